"""A few rows to measure an export on. Only the figure leaves the check: no row is stored or shown."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ft.engine.core.events import Counted
from ft.engine.core.example import Example
from ft.engine.data.corpus import Rows
from ft.engine.data.media import Entry
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import LAST_TOKEN
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.engine.train.history import corpus_of
from ft.errors import UserError
from ft.recipes.schema import method_of
from ft.tools.generator import generating, plan_room
from ft.tools.trained import Trained

_MOST_ROWS = 32
_FEWEST_ROWS = 4
_TOKENS = 2048  # of all rows, once there are the fewest
_ROW_TOKENS = 512
_ANSWER_TOKENS = 64
_GENERAL_ROWS = (
    ("When does the train leave?", "It leaves at 7:45, from the second platform."),
    ("My parcel has not come.", "I am sorry to hear that. What is the order number?"),
    ("What is 17 times 6?", "17 times 6 is 102."),
    ("Why is the sea salty?", "Rivers carry salts into it, and only the water evaporates."),
    ("Reverse a list in Python.", "Use `items[::-1]`, or call `items.reverse()`."),
    ("Is this review positive? 'Cold soup, rude staff.'", "No, it is negative."),
    ("Say good morning in French.", "Bonjour."),
    ("Suggest a name for a grey cat.", "How about Pebble, or Smoke?"),
)


@dataclass(frozen=True)
class Sample:
    examples: list[Example]
    description: str
    attachments: list[Entry] = field(default_factory=list)  # their tokens mean them only while these are held


def draw_sample(trained: Trained) -> Sample:
    """From the run's own rows while its data is what it trained on, and else general ones with its system prompt."""
    if not (rows := _training_rows(trained)):
        examples = [_shortened(each, trained) for each in _general_examples(trained)]
        return Sample(examples, "general rows")
    assert trained.run is not None
    examples = []
    count = 0
    for index in np.random.RandomState(0).permutation(len(rows))[:_MOST_ROWS]:
        if count >= _FEWEST_ROWS and sum(map(len, examples)) >= _TOKENS:
            break
        examples += [_shortened(side[0], trained) for side in rows.sides(index)]
        count += 1
    if method_of(trained.run.recipe).generates:
        examples = _answered(trained, [each.tokens for each in examples])
    return Sample(examples, f"{count} of the run's rows", trained.base.media.entries_in(x.tokens for x in examples))


def _training_rows(trained: Trained) -> Rows | None:
    run = trained.run
    if not run:
        return None
    try:
        corpus = corpus_of(run, trained.base, lambda event: None)
    except UserError:
        return None
    return corpus.train if corpus.digest == run.record.get("data") else None


def _general_examples(trained: Trained) -> list[Example]:
    renderer = trained.renderer
    train_on = "assistant" if trained.base.head.writes_text else LAST_TOKEN
    examples = []
    for question, answer in _GENERAL_ROWS:
        with suppress(BadRow):
            examples += renderer.example(renderer.framed(question, answer), train_on)
    return examples


def _shortened(example: Example, trained: Trained) -> Example:
    """The stretch that ends with its first supervised tokens. A row with an attachment keeps its beginning."""
    places = np.flatnonzero(example.supervised)[:_ANSWER_TOKENS]
    end = places[-1] + 1 if len(places) else len(example)
    has_attachment = bool((example.tokens < 0).any())
    start = 0 if has_attachment else max(0, end - min(_ROW_TOKENS, trained.base.context))
    supervised = example.supervised[start:end].copy()
    supervised[0] = False
    return Example(example.tokens[start:end], supervised)


def _answered(trained: Trained, prompts: list[np.ndarray]) -> list[Example]:
    """Each prompt with an answer that the tuned model samples."""
    longest = max(map(len, prompts))
    limit = max(1, min(_ANSWER_TOKENS, _TOKENS // len(prompts), trained.base.context - longest))
    sampling = Sampling(limit, frozenset(trained.renderer.stop_tokens))
    handles = [Handle(Request(prompt, 1, (number,)), sampling) for number, prompt in enumerate(prompts)]
    model = trained.load("tuned")
    with model.using(trained.fastest_route(model)), generating(model, plan_room(trained, longest + limit)) as generator:
        for done in generator.complete(handles):
            trained.report(Counted("Sampling answers to check on", done, len(handles)))
    return [Example.of(prompt, each.completion.tokens) for prompt, each in zip(prompts, handles, strict=True)]
