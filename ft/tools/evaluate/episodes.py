"""Episodes for the questions of a run with tools."""

from ft.engine.core.events import Counted
from ft.engine.data.response import Response
from ft.engine.generation.requests import Sampling
from ft.engine.methods.episodes.calls import FAILURES
from ft.engine.methods.episodes.play import Opening, Player
from ft.engine.methods.rewards.functions import Rewards
from ft.tools.evaluate.answers import Answer, Decoding
from ft.tools.evaluate.marks import reward_marks
from ft.tools.evaluate.questions import Question
from ft.tools.generator import Generator
from ft.tools.trained import Trained


def play_all(
    trained: Trained,
    generator: Generator,
    player: Player,
    rewards: Rewards | None,
    questions: list[Question],
    decoding: Decoding,
    limit: int,
    step: int,
) -> list[Answer]:
    """An episode for each entry of `questions`. A batch is rewarded at once, as the next resets its environments."""
    size = generator.room.lanes
    sampling = Sampling(limit, frozenset(trained.renderer.stop_tokens), decoding.temperature)
    answers = []
    for start in range(0, len(questions), size):
        trained.report(Counted("Playing episodes", start, len(questions)))
        batch = questions[start : start + size]
        openings = [Opening(x.where, x.original, (decoding.seed, number)) for number, x in enumerate(batch, start)]
        episodes = generator.play(player, openings, sampling)
        rollouts = [episode.rollout(each.where, each.original) for each, episode in zip(batch, episodes, strict=True)]
        scored = reward_marks(rewards, rollouts, step) if rewards else [{}] * len(batch)
        for each, marks in zip(episodes, scored, strict=True):
            counts = {"tool_calls": each.counts["calls"], "failed_calls": sum(each.counts[x] for x in FAILURES)}
            response = Response.of(each.answer, is_complete=not each.is_cut)
            answers.append(Answer(response, each.tokens, each.messages, {**marks, **counts}))
    return answers
