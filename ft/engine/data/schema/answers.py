"""What a source's JSON answers have in common, noted while they are tokenized."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ft.engine.core.task import Spelling
from ft.engine.data.formats import Chat, Completion, Row
from ft.engine.data.read.record import BadRow
from ft.engine.data.schema.checked import Checker, parse_answer
from ft.engine.data.schema.shape import Shape
from ft.engine.data.template import CLOSE_THOUGHT, OPEN_THOUGHT

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_GAPS = re.compile(r"\s*[,:]\s*|[{\[]\s|\s[}\]]")
_ESCAPED_LETTER = re.compile(r"(?<!\\)(?:\\\\)*\\u(?!00[0-7])")
_MOST_GAPS = 8


class Taught(NamedTuple):
    text: str  # after any reasoning
    has_reasoning: bool = False
    has_calls: bool = False


@dataclass
class JsonAnswers:
    shape: Shape = field(default_factory=Shape)
    gaps: list[str] = field(default_factory=list)  # each comma, colon or bracket with the white space around it
    marks: list[str] = field(default_factory=list)  # of `escaped`, `unescaped`, `padded` and `reasoned`

    def add(self, answer: Taught) -> bool:
        """Whether it is an object or an array, and so has been added."""
        text = answer.text.strip()
        if answer.has_calls or not text.startswith(("{", "[")):
            return False
        try:
            shape = Shape.of(parse_answer(text))
        except ValueError:
            return False
        marks = {
            "escaped": _ESCAPED_LETTER.search(text),
            "unescaped": not text.isascii(),
            "padded": answer.text[0].isspace() and not answer.has_reasoning,
            "reasoned": answer.has_reasoning,
        }
        gaps = _GAPS.findall(_STRING.sub("0", text))
        self.merge(JsonAnswers(shape, gaps, [name for name, is_seen in marks.items() if is_seen]))
        return True

    def merge(self, other: "JsonAnswers") -> None:
        self.shape.add(other.shape)
        self.gaps = list(dict.fromkeys(self.gaps + other.gaps))[:_MOST_GAPS]
        self.marks = list(dict.fromkeys(self.marks + other.marks))

    @property
    def spelling(self) -> Spelling:
        colon = next((gap for gap in self.gaps if ":" in gap), Spelling.colon)
        comma = next((gap for gap in self.gaps if "," in gap), colon.replace(":", ","))
        return Spelling(
            comma=comma,
            colon=colon,
            has_free_space=not set(self.gaps) <= {comma, colon} or "\n" in comma + colon,
            is_ascii="escaped" in self.marks and "unescaped" not in self.marks,
            is_padded="padded" in self.marks,
            reasons="reasoned" in self.marks,
        )


def taught_answers(row: Row) -> list[Taught]:
    """Of a pair, the chosen one. A row that is rated as bad teaches none."""
    sample = row.samples[0]
    if not row.label:
        return []
    if isinstance(sample, Completion):
        return [] if sample.completion is None else [_taught(sample.completion)]
    if not isinstance(sample, Chat):
        return []
    turns = [x for x in sample.messages[sample.prompt_turns :] if x["role"] == "assistant" and x.get("weight", 1)]
    return [_taught(x["content"] or "", x.get("reasoning_content") or "", "tool_calls" in x) for x in turns]


def hold_against(checker: Checker, row: Row) -> None:
    """Raises `BadRow` if the row teaches an answer that the schema forbids."""
    fix = "fix the row, or change `data.schema`"
    for answer in taught_answers(row):
        if answer.has_calls:
            raise BadRow("the answer calls a tool, and `data.schema` allows only its JSON", fix)
        if problem := checker.problem(answer.text):
            raise BadRow(f"the answer {problem}", fix)


def _taught(text: str, reasoning: str = "", has_calls: bool = False) -> Taught:
    if CLOSE_THOUGHT in text and not text.lstrip().startswith(("{", "[")):
        thought, _, text = text.partition(CLOSE_THOUGHT)
        reasoning += thought.strip().removeprefix(OPEN_THOUGHT)
        text = text.lstrip()
    return Taught(text, bool(reasoning.strip()), has_calls)
