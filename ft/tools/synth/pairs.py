"""How a model is asked for a question and its answer, and how its reply is read."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ft.tools.remote.forms import closed_object, unfenced

SCHEMA = closed_object({"question": {"type": "string"}, "answer": {"type": "string"}})
_TASK = (
    "Write one question that this passage answers, and its answer. The question must name its subject, because "
    "whoever reads it will not see the passage. Answer in one sentence, with the passage's own words and in its "
    'language. Reply in JSON, with the keys "question" and "answer".'
)
_EARLIER_SHOWN = 8
_THE_PASSAGE = (
    r"(?:according to|based on|(?:as )?(?:mentioned|stated|described) in|in) (?:the|this) (?:passage|text|document)"
)
_MENTION = re.compile(rf"^{_THE_PASSAGE}, (\w)|,? {_THE_PASSAGE}(?=[.?]?$)", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    question: str
    answer: str


def prompt_for(passage: str, earlier: Sequence[str]) -> str:
    """`earlier` are the questions that the passage has had."""
    listed = "".join(f"\n- {each}" for each in earlier[-_EARLIER_SHOWN:])
    others = f"\n\nAsk about another fact than these questions do:{listed}" if listed else ""
    return f"Passage:\n{passage}\n\n{_TASK}{others}"


def read_pair(reply: str) -> Pair | None:
    with suppress(ValueError, RecursionError):  # as is half of a character, which no file could hold
        if pair := _first_pair(json.loads(unfenced(reply.strip()), strict=False)):
            (pair.question + pair.answer).encode()
            return pair
    return None


def _first_pair(value: Any) -> Pair | None:
    """A server that does not hold the model to the schema may give a list of them."""
    if isinstance(value, dict) and all(type(value.get(key)) in (str, int, float) for key in ("question", "answer")):
        pair = Pair(_standing_alone(str(value["question"])), _standing_alone(str(value["answer"])))
        return pair if all(any(map(str.isalnum, each)) for each in (pair.question, pair.answer)) else None
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(_first_pair, inner)), None)


def _standing_alone(text: str) -> str:
    """Without "according to the passage", since the tuned model will have none."""
    return _MENTION.sub(lambda found: (found[1] or "").upper(), text.strip())
