"""Greedy episodes for the questions of a run with tools."""

from ft.engine.core.events import Counted
from ft.engine.data.response import Response
from ft.engine.generation.requests import Sampling
from ft.engine.methods.episodes.calls import FAILURES
from ft.engine.methods.episodes.play import Opening
from ft.engine.methods.user_code import UserCode
from ft.tools.evaluate.answers import Answer
from ft.tools.evaluate.marks import reward_marks
from ft.tools.evaluate.questions import Question
from ft.tools.generator import Generator
from ft.tools.trained import Trained


def play_all(
    trained: Trained, generator: Generator, code: UserCode, questions: list[Question], limit: int, step: int
) -> list[Answer]:
    """Each batch is rewarded at once, because the next one resets its environments."""
    assert code.toolbox is not None
    player, size = trained.player(code.toolbox, generator.room.longest), generator.room.lanes
    sampling, answers = Sampling(limit, frozenset(trained.renderer.stop_tokens), 0.0), list[Answer]()
    for start in range(0, len(questions), size):
        trained.report(Counted("Playing episodes", start, len(questions)))
        batch = questions[start : start + size]
        openings = [Opening(each.where, each.original, (number,)) for number, each in enumerate(batch, start)]
        episodes = generator.play(player, openings, sampling)
        rollouts = [episode.rollout(each.where, each.original) for each, episode in zip(batch, episodes, strict=True)]
        rewards = reward_marks(code.rewards, rollouts, step) if code.rewards else [{}] * len(batch)
        for each, marks in zip(episodes, rewards, strict=True):
            counts = {"tool_calls": each.counts["calls"], "failed_calls": sum(each.counts[x] for x in FAILURES)}
            response = Response.of(each.answer, is_complete=not each.is_cut)
            answers.append(Answer(response, each.tokens, each.messages, {**marks, **counts}))
    return answers
