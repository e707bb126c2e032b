"""Finds a run's `Task` in its training rows."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.core.task import Task
from ft.engine.data.corpus import Corpus
from ft.engine.data.reread import settings_for
from ft.engine.data.rows import Rows
from ft.engine.data.traits import MOST_ANSWERS, Traits
from ft.errors import quoted
from ft.recipes.schema import Recipe, method_of

# The share of rows whose answer occurs once estimates the chance that a new row has an unseen one (Good-Turing).
_UNLIKELY = 0.05
_FEW_ANSWERS = 10  # among more than these, an answer that recurs only because its prompt does counts as occurring once


def find_task(stated: Task, recipe: Recipe, corpus: Corpus, report: Report) -> Task:
    """Adds what the rows show to what the recipe states. The first source that has prompts says how they are framed."""
    rows = corpus.train
    sources = [(part.source, Traits.from_json(part.report.traits)) for part in rows.parts]
    layouts = {json.dumps(layout): layout for _, traits in sources for layout in traits.layouts}
    task = replace(stated, columns=list(layouts.values()), choices=_choices(recipe, rows, report))
    task = replace(task, end_of_turn=corpus.template.end_of_turn_id if corpus.template else None)
    task = replace(task, has_model_written_rows=any(traits.is_model_written for _, traits in sources))
    if recipe.grpo.environment:
        columns = rows.original(0)["columns"]
        task = replace(task, reset_columns={name: value for name, value in columns.items() if name != "prompt"})
    for source, traits in sources:
        if traits.systems:
            return replace(
                task,
                is_chat=traits.has_chats,
                system=_shared(traits.systems) or settings_for(recipe.data, source).system,
                tools=_shared(traits.tools),
                uses_tools=any(traits.tools) or recipe.grpo.has_tools,
                question=_shared(traits.questions),
            )
    return replace(task, system=None)


def _shared(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else None


def _choices(recipe: Recipe, rows: Rows, report: Report) -> list[str]:
    """Each is spelled as the rows most often do, with any white space at its ends."""
    wanted = recipe.data.choices
    if wanted == "off" or not method_of(recipe).writes_text:
        return []
    prompts = _prompts_by_answer(rows)
    counts = Counter({answer: len(own) for answer, own in prompts.items()})
    spellings = {answer.strip(): answer for answer, _ in reversed(counts.most_common())}
    if wanted == "auto":
        return sorted(spellings.values()) if _is_closed(prompts) else []
    if unlisted := sorted(spellings.keys() - set(map(str.strip, wanted))):
        example = quoted(unlisted[0])
        report(Notice(f"{len(unlisted):,} of the rows' answers are not in `data.choices`, such as {example}."))
    return [spellings.get(choice.strip(), choice) for choice in wanted]


def _prompts_by_answer(rows: Rows) -> dict[str, list[int]]:
    """For each answer of these rows, a hash of each prompt that has it. Empty if some source has free text."""
    found: dict[str, list[int]] = defaultdict(list)
    for part in rows.parts:
        if (answers := Traits.from_json(part.report.traits).answers) is None:
            return {}
        numbers = set(part.tokens.table["numbers"][part.rows].tolist())
        for answer, places in answers.items():
            found[answer] += [prompt for number, prompt in places if number in numbers]
    return {answer: prompts for answer, prompts in found.items() if prompts}


def _is_closed(prompts: dict[str, list[int]]) -> bool:
    by_label: dict[str, list[int]] = defaultdict(list)
    for answer, own in prompts.items():
        by_label[answer.strip()] += own
    if not 2 <= len(by_label) <= MOST_ANSWERS or any(map(_is_json_object, by_label)):
        return False
    counts = [len(own if len(by_label) <= _FEW_ANSWERS else set(own)) for own in by_label.values()]
    return counts.count(1) <= _UNLIKELY * sum(counts)


def _is_json_object(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(text.removeprefix("```json").strip("`")), dict)
    return False
