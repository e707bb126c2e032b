"""How likely each answer of the training rows is to be wrong, by the kind of rows."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ft.engine.core.events import Counted
from ft.engine.core.example import Example
from ft.engine.data.corpus import Rows
from ft.engine.device.memory import free_memory
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.engine.model.model import Model
from ft.engine.model.score import totals
from ft.tools.audit.exchanges import Exchange, shared_length
from ft.tools.audit.features import Features, Stretch, read_features
from ft.tools.audit.probe import blocks, left_out_predictions, log_odds_of_wrong, similarities
from ft.tools.generator import generating, plan_room
from ft.tools.options import Side
from ft.tools.trained import Trained

_SIDES: tuple[Side, ...] = ("base", "tuned")  # the base has not learned any wrong answer by heart
_ROWS_AT_ONCE = 64
_ANSWERED_SHARE = 0.1  # of free answers, the most suspicious get a suggestion
_SPARE_TOKENS = 32  # for a suggestion, beyond twice the row's own answer


@dataclass(frozen=True)
class Suspect:
    row: int
    log_odds: float
    suggested: str | None


def among_labels(trained: Trained, exchanges: list[Exchange]) -> list[Suspect]:
    """Predicts each label from the features of its prompt."""
    distinct = {tuple(each.answer): each for each in exchanges}
    texts = {key: trained.renderer.parse(x.prompt, x.answer).answer.strip() for key, x in distinct.items()}
    numbers = {label: number for number, label in enumerate(sorted(set(texts.values())))}
    given = [numbers[texts[tuple(each.answer)]] for each in exchanges]
    start = shared_length([each.prompt for each in exchanges])
    stretches = [Stretch(each.example, start, len(each.prompt)) for each in exchanges]
    return _classified(trained, exchanges, stretches, [each.question for each in exchanges], given, list(numbers))


def among_ratings(trained: Trained, exchanges: list[Exchange], names: Sequence[str]) -> list[Suspect]:
    """Predicts whether each answer is marked good from its features."""
    stretches = [Stretch(each.example, len(each.prompt), len(each.prompt) + len(each.answer)) for each in exchanges]
    keys = [(each.question, *each.answer) for each in exchanges]
    return _classified(trained, exchanges, stretches, keys, [each.side for each in exchanges], names)


def among_pairs(trained: Trained, rows: Rows, names: Sequence[str]) -> list[Suspect]:
    """Predicts the order of each pair from the difference between its answers' features, and from the run's margin."""
    pairs = []
    for sides in rows:
        examples = [side[-1] for side in sides]
        start = shared_length([each.tokens for each in examples])
        pairs.append([Stretch(each, start, len(each)) for each in examples])
    predicted = torch.zeros(len(_SIDES), len(rows))
    preferences = torch.zeros(len(_SIDES), len(rows))
    for side, block, features in _features(trained, pairs):
        similarity = similarities(features.views[0::2] - features.views[1::2], centred=False)
        keys = rows.column("digests")[block.numpy()].tolist()
        predicted[side, block] = left_out_predictions(similarity, torch.ones(len(block), 1), keys)[:, 0]
        preferences[side, block] = features.totals[0::2] - features.totals[1::2]
    margins = torch.cat([predicted, preferences.diff(dim=0)])
    # Each kind of margin counts as far as it agrees with the rows.
    weights = margins.mean(dim=1).clamp(min=0) / margins.square().mean(dim=1).clamp(min=1e-12)
    scores = torch.stack([weights @ margins / len(margins), torch.zeros(len(rows))], dim=1)
    return _suspects(range(len(rows)), scores, torch.zeros(len(rows), dtype=torch.long), names)


def among_free_answers(trained: Trained, exchanges: list[Exchange]) -> list[Suspect]:
    """A right answer is far likelier after its own prompt than after another row's. A wrong one is not."""
    with _loaded(trained, "tuned") as model:
        own = _losses(trained, model, [each.example for each in exchanges], "Scoring the answers")
        elsewhere = _losses(
            trained, model, _after_other_prompts(trained, exchanges), "Scoring them after other prompts"
        )
        log_odds = np.log(own.clip(min=1e-9) / (elsewhere + 1))  # the 1 spares an answer that fits any prompt
        count = max(_ROWS_AT_ONCE, round(_ANSWERED_SHARE * len(exchanges)))
        suggestions = _answers(trained, model, [exchanges[at] for at in np.argsort(-log_odds, kind="stable")[:count]])
    return [Suspect(x.row, odds, suggestions.get(x)) for x, odds in zip(exchanges, log_odds.tolist(), strict=True)]


def _classified(
    trained: Trained,
    exchanges: list[Exchange],
    stretches: list[Stretch],
    keys: Sequence[Hashable],
    given: list[int],
    names: Sequence[str],
) -> list[Suspect]:
    labels = torch.tensor(given)
    scores = torch.zeros(len(given), len(names))
    for _, block, features in _features(trained, [[each] for each in stretches]):
        similarity = similarities(features.views, centred=True) + 1  # the 1 fits an intercept
        targets = one_hot(labels[block], len(names)).float()
        scores[block] += left_out_predictions(similarity, targets, [keys[row] for row in block.tolist()]) / len(_SIDES)
    return _suspects([each.row for each in exchanges], scores, labels, names)


def _suspects(rows: Sequence[int], scores: Tensor, given: Tensor, names: Sequence[str]) -> list[Suspect]:
    suggested = [names[number] for number in scores.argmax(dim=1).tolist()]
    return list(map(Suspect, rows, log_odds_of_wrong(scores, given).tolist(), suggested))


def _features(trained: Trained, rows: list[list[Stretch]]) -> Iterator[tuple[int, Tensor, Features]]:
    """Yields the number of each side, each block of the rows, and its features."""
    total = sum(map(len, rows))
    done = 0

    def advance(side: Side, count: int) -> None:
        nonlocal done
        done += count
        trained.report(Counted(f"Reading the rows with the {side} model", done, total))

    for number, side in enumerate(_SIDES):
        done = 0
        with _loaded(trained, side) as model:
            for block in blocks(len(rows)):
                stretches = [each for row in block for each in rows[row]]
                yield number, torch.from_numpy(block), read_features(model, stretches, partial(advance, side))
        del model  # before the next one loads


@contextmanager
def _loaded(trained: Trained, side: Side) -> Iterator[Model]:
    free_memory(torch.device(trained.hardware.device))
    model = trained.load(side)
    model.tower.use_cache(model.tower.new_cache(1))
    with model.using(trained.fastest_route(model)):
        yield model


def _after_other_prompts(trained: Trained, exchanges: list[Exchange]) -> list[Example]:
    order = np.random.RandomState(0).permutation(len(exchanges))
    lenders = dict(zip(order, np.roll(order, 1), strict=True))
    shortest = min((each.prompt for each in exchanges), key=len)
    examples = []
    for at, each in enumerate(exchanges):
        prompt = exchanges[lenders[at]].prompt
        fits = len(prompt) + len(each.answer) <= trained.base.context
        examples.append(Example.of(prompt if fits else shortest, each.answer))
    return examples


def _losses(trained: Trained, model: Model, examples: list[Example], work: str) -> np.ndarray:
    found = []
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        trained.report(Counted(work, start, len(examples)))
        found += totals(model, examples[start : start + _ROWS_AT_ONCE])
    return -np.array(found)


def _answers(trained: Trained, model: Model, exchanges: list[Exchange]) -> dict[Exchange, str]:
    """The tuned model's greedy ones."""
    stops = frozenset(trained.renderer.stop_tokens)
    handles = {}
    for each in exchanges:
        limit = min(2 * len(each.answer) + _SPARE_TOKENS, trained.base.context - len(each.prompt))
        handles[each] = Handle(Request(each.prompt, 1, (0,)), Sampling(limit, stops, 0.0))
    longest = max(len(each.prompt) + handle.sampling.max_new_tokens for each, handle in handles.items())
    with generating(model, plan_room(trained, longest)) as generator:
        for done in generator.complete(handles.values()):
            trained.report(Counted("Suggesting answers", done, len(handles)))
    responses = {x: trained.renderer.parse(x.prompt, handle.completion.tokens) for x, handle in handles.items()}
    return {each: response.answer for each, response in responses.items() if response.is_complete}
