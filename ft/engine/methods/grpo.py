"""Group relative policy optimization: sample completions, score them, and learn from the better ones."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, Step, StepRow, to_device
from ft.engine.core.example import Example
from ft.engine.data.media import previews
from ft.engine.generation.requests import Completion, EngineSampler, Request, Sampler
from ft.engine.methods.episodes.episode import Episode, tool_metrics
from ft.engine.methods.episodes.play import Opening
from ft.engine.methods.method import Method, MicroBatchLoss, Objective, StepAbandoned, T
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.model.score import score, score_reference
from ft.errors import UserError
from ft.recipes.schema import Recipe

_SPREAD_FLOOR = 1e-4  # TRL's


@dataclass(frozen=True)
class _Weighting:
    """How one completion enters the loss: its advantage, and what each of its tokens' losses is multiplied by."""

    completion: Completion
    advantage: float
    weight: float


@dataclass(frozen=True)
class _Scores:
    """For each completion its score by each reward, and its `log_extra` columns; and the values to log, by name."""

    marks: list[tuple[np.ndarray, dict[str, Any]]]
    logged: dict[str, list[float]]


class GrpoMethod(Method):
    first_loss = 0.0  # a group's advantages sum to 0
    rewards: Rewards
    sampler: Sampler

    def objective(self, step: Step) -> Objective:
        settings, size = self.recipe.grpo, self.recipe.grpo.generations
        scheduled = step
        idle_prompts = self.idle_prompts if step.number else None  # an evaluation takes every row
        places = idle_prompts.places_to_sample(step) if idle_prompts else range(len(step.rows))
        requests = _at(places, self.requests(step, size))
        step = Step(step.number, _at(places, step.rows), _at(places, step.groups))
        sampled_share = len(step.rows) / len(scheduled.rows)
        own = self._unless_abandoned(partial(self._play, step, requests))
        episodes = self.gathered([replace(each, environment=None) for each in own], size)
        rewards, metrics = self._rewards(step, own, episodes)
        completions, examples = [each.own for each in episodes], [each.example for each in episodes]
        lengths = np.array([len(each.tokens) for each in completions])
        is_cut = np.array([each.is_cut for each in episodes])
        counted = np.where(is_cut & self.recipe.trl.mask_truncated_completions, 0, lengths)
        advantages = group_advantages(rewards.reshape(-1, size), self.recipe.trl.scale_rewards).flatten()
        weights = self._token_weights(counted) * sampled_share  # as if the skipped groups were there, and idle
        weightings = {
            example: _Weighting(completion, advantage, weight)
            for example, completion, advantage, weight in zip(examples, completions, advantages, weights, strict=True)
            if weight and (advantage or settings.beta)  # the others add nothing to the loss or the gradient
        }
        metrics |= {"completion_tokens": lengths.mean(), "longest_completion": lengths.max()}
        metrics["cut_off_share"] = is_cut.mean()
        metrics["idle_group_share"] = 1 - advantages.reshape(-1, size).any(axis=1).mean()
        if idle_prompts:
            idle_prompts.note(scheduled, list(map(_is_idle, rewards.reshape(-1, size))))
            metrics["skipped_share"] = 1 - sampled_share
        if entropies := [value for each in completions for value in each.entropies]:
            metrics["entropy"] = np.mean(entropies)
        if self.player:  # how long tools take decides which rows share a batch, and with that the last digits
            metrics |= {"entropy": round(metrics["entropy"], 4), **tool_metrics(episodes)}
        sampled, scored = Step.of(examples, step.number, step.rows), Step.of(weightings)
        weight = counted.sum() if self.recipe.trl.loss_type == "dapo" else len(completions)
        figures = {name: float(value) for name, value in metrics.items()}
        loss = partial(self._micro_batch_loss, weightings=weightings, step_tokens=int(counted.sum()))
        row_rewards = np.ma.masked_invalid(rewards.reshape(-1, size)).mean(axis=1).filled(np.nan).tolist()
        return Objective(sampled, scored, loss, float(weight), figures, row_rewards)

    @staticmethod
    def trl_arguments(recipe: Recipe) -> dict[str, Any]:
        grpo, shaping = recipe.grpo, ("loss_type", "scale_rewards", "mask_truncated_completions")
        own = {"num_generations": grpo.generations, "max_completion_length": grpo.max_new_tokens}
        own |= grpo.model_dump(include={"temperature", "top_p", "beta"})
        own |= {"max_tool_calling_iterations": grpo.max_turns - 1} if grpo.has_tools else {}
        return own | {name: value for name, value in recipe.trl if name in shaping or "vllm" in name}

    def _play(self, step: Step, requests: Sequence[Request]) -> list[Episode]:
        """This rank's share of the step's episodes."""
        size, player = self.recipe.grpo.generations, self.player
        requests, rows = self.own_share(requests), self.own_share(step.rows)
        if not (player and rows):
            sampled = enumerate(self.sampled(requests))
            return [Episode.of(requests[at // size].prompt, each, self.model.stop_tokens) for at, each in sampled]
        sampler = self.sampler
        assert isinstance(sampler, EngineSampler)
        pairs = zip(rows, requests, strict=True)
        openings = [Opening(row.where, row.original, x.key, index) for row, x in pairs for index in range(size)]
        return sampler.run(lambda engine_for: player.play(engine_for, openings, sampler.sampling))

    def _unless_abandoned(self, work: Callable[[], T]) -> T:
        """Runs the user's code. If it fails in any process, all leave the step."""
        cause, group = None, self.model.parallelism.process_group
        try:
            result = work()
        except (UserError, KeyboardInterrupt) as error:
            cause = error
        self.model.parallelism.finish_passes()
        if causes := [each for each in group.gather(cause) if each]:
            raise StepAbandoned(causes[0] if group.is_main else None)
        return result

    def _micro_batch_loss(
        self, batch: Batch, weightings: dict[Example, _Weighting], step_tokens: int
    ) -> MicroBatchLoss:
        settings, own = self.recipe.grpo, [weightings[example] for example in batch.examples]
        reference = score_reference(self.model, batch, settings.temperature) if settings.beta else None
        log_probs = score(self.model, batch, settings.temperature)
        lengths = [len(each.completion.tokens) for each in own]
        per_token = np.repeat([(each.advantage, each.weight) for each in own], lengths, axis=0)
        advantages, weights = to_device(per_token.T, log_probs.device, torch.float32)
        if self.recipe.trl.use_vllm and self.recipe.trl.vllm_importance_sampling_correction:
            advantages = advantages * self._importance(log_probs.detach(), [each.completion for each in own])
        kl = None if reference is None else token_kl(log_probs, reference)
        loss = (grpo_token_losses(log_probs, advantages, kl, settings.beta) * weights).sum()
        return MicroBatchLoss(loss, {} if kl is None else {"kl": kl.sum() / step_tokens})

    def _token_weights(self, counted: np.ndarray) -> np.ndarray:
        """What each completion's token losses are multiplied by. The divisor is the whole step's."""
        most_tokens = self.recipe.grpo.max_new_tokens * len(counted)
        divisors = {"dapo": counted.sum(), "grpo": counted * len(counted), "dr_grpo": most_tokens}
        return (counted > 0) / np.maximum(divisors[self.recipe.trl.loss_type], 1)

    def _importance(self, log_probs: Tensor, completions: list[Completion]) -> Tensor:
        """Corrects for vLLM's probabilities differing from the policy's."""
        trl = self.recipe.trl
        sampled = log_probs.new_tensor([value for each in completions for value in each.log_probs])
        gaps = (log_probs - sampled).nan_to_num()
        if trl.vllm_importance_sampling_mode.startswith("sequence"):
            by_completion = gaps.split([len(each.tokens) for each in completions])
            gaps = torch.cat([part.sum().expand_as(part) for part in by_completion])
        ratios = gaps.exp()
        lowest, highest = trl.vllm_importance_sampling_clip_min, trl.vllm_importance_sampling_clip_max
        clipped = ratios.clamp(lowest or 0, highest or math.inf)
        truncates = trl.vllm_importance_sampling_mode.endswith("truncate")
        return clipped if truncates else torch.where(clipped == ratios, ratios, 0)

    def _rewards(self, step: Step, own: list[Episode], episodes: list[Episode]) -> tuple[np.ndarray, dict[str, Any]]:
        """One process calls the rewards, so they see the whole step and run once. Environments cannot leave their
        process, so with those each one scores its own episodes."""
        size, group = self.recipe.grpo.generations, self.model.parallelism.process_group
        is_local = bool(self.player and self.player.toolbox.has_environments)
        rows, scored = (self.own_share(step.rows), own) if is_local else (step.rows, episodes)
        calls_rewards = (self.model.parallelism.row_group if is_local else group).is_main
        rollouts = self._rollouts(rows, scored) if calls_rewards else []
        found = self._unless_abandoned(partial(self._scores, rollouts))
        parts = group.gather(found)
        marks = self.gathered(found.marks, size) if is_local else parts[0].marks
        rewards = self.rewards.total(scores := np.array([row for row, _ in marks]))
        metrics = {"reward": 0.0, **_mean_and_spread("reward", rewards)}
        for name, column in zip(self.rewards.names, scores.T, strict=True):
            metrics |= _mean_and_spread(f"rewards/{name}", column)
        for name in dict.fromkeys(name for part in parts for name in part.logged):
            values = [value for part in parts for value in part.logged.get(name, ())]
            metrics[name] = sum(values) / (len(values) if name.startswith("custom/") else 1)
        if step.number and group.is_main:
            extras = [columns for _, columns in marks]
            self._save_samples(step, rollouts[:size], rewards[:size], extras[:size])
            rollouts = self._rollouts(step.rows, episodes) if is_local else rollouts
            self.save_episodes(list(self._episode_lines(step, episodes, rollouts, scores, extras)))
        return rewards, metrics

    def _rollouts(self, rows: Sequence[StepRow], episodes: list[Episode]) -> list[Rollout]:
        own = ((rows[place // self.recipe.grpo.generations], each) for place, each in enumerate(episodes))
        if self.player:
            return [each.rollout(row.where, row.original) for row, each in own]
        return [Rollout.of(self.base.renderer, row.where, row.original, each.prompt, each.tokens) for row, each in own]

    def _scores(self, rollouts: list[Rollout]) -> _Scores:
        if not rollouts:
            return _Scores([], {})
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = {}
        hooks = {
            "trainer_state": self.trainer_state(),
            "log_metric": lambda name, value: logged[f"custom/{name}"].append(float(value)),
            "log_extra": lambda column, values: extras.update({column: list(values)}),
        }
        scores = self.rewards(rollouts, hooks)
        # As JSON, because they may go to another process.
        extras = json.loads(json.dumps(extras, default=str))
        marks = [(row, {name: x[at] for name, x in extras.items() if len(x) > at}) for at, row in enumerate(scores)]
        return _Scores(marks, {**logged, **{name: [count] for name, count in self.rewards.counts().items()}})

    def _episode_lines(
        self, step: Step, episodes: list[Episode], rollouts: list[Rollout], scores: np.ndarray, extras: list[Any]
    ) -> Iterator[dict[str, Any]]:
        """A line for each completion. Only a group's first has the prompt, which may be long."""
        size, rewards = self.recipe.grpo.generations, self.rewards.total(scores)
        for place, (episode, rollout) in enumerate(zip(episodes, rollouts, strict=True)):
            row = step.rows[place // size]
            line: dict[str, Any] = {
                "step": step.number,
                "row": self.row_numbers[row.index],
                "reward": _number(rewards[place]),
                "tokens": len(episode.own.tokens),
                "cut_off": episode.is_cut,
                "completion": rollout.text,
            }
            if len(self.rewards.names) > 1:
                line["rewards"] = dict(zip(self.rewards.names, map(_number, scores[place]), strict=True))
            if rollout.messages:
                line["messages"] = rollout.messages
            if extras[place]:
                line["extra"] = extras[place]
            yield line if place % size else line | {"where": row.where, "prompt": rollout.prompt}

    def _save_samples(self, step: Step, rollouts: list[Rollout], rewards: np.ndarray, extras: list[Any]) -> None:
        """The best and the worst of one prompt's completions."""
        ranked = np.argsort(np.nan_to_num(rewards, nan=-np.inf), kind="stable")
        shown = previews(entry.attachment for entry in self.base.media.entries_in([step.examples[0].tokens]))
        for index in (ranked[-1], ranked[0]):
            rollout, reward = rollouts[index], _number(rewards[index])
            sample = {
                "step": step.number,
                "prompt": rollout.prompt,
                **shown,
                "completion": rollout.text,
                "reward": reward,
            }
            self.save_sample(extras[index] | sample | ({"messages": rollout.messages} if rollout.messages else {}))


def grpo_token_losses(log_probs: Tensor, advantages: Tensor, kl: Tensor | None, beta: float) -> Tensor:
    """The policy-gradient loss of each token. Training is on-policy, so the ratio is 1 and nothing clips."""
    ratio = (log_probs - log_probs.detach()).exp()
    return ratio * (-advantages if kl is None else beta * kl - advantages)


def token_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the KL divergence from the reference that is never negative."""
    return (reference - log_probs).expm1() - (reference - log_probs)


def group_advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Normalises rewards, [groups, completions]. An unscored one (NaN) gets 0 and is left out of the mean."""
    advantages, scored = np.zeros_like(rewards), ~np.isnan(rewards)
    for group, (values, known) in enumerate(zip(rewards, scored, strict=True)):
        if len(set(values[known])) > 1:  # equal rewards give exactly 0, which subtracting their mean might not
            spread = (rewards[scored] if scale == "batch" else values[known]).std(ddof=1) + _SPREAD_FLOOR
            advantages[group, known] = (values[known] - values[known].mean()) / (1 if scale == "none" else spread)
    return advantages


def _at(places: Sequence[int], values: Sequence[T]) -> tuple[T, ...]:
    return tuple(values[place] for place in places)


def _is_idle(rewards: np.ndarray) -> bool:
    """A group whose rewards failed says nothing about its prompt."""
    known = rewards[~np.isnan(rewards)]
    return len(known) > 1 and len(set(known)) == 1


def _number(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def _mean_and_spread(name: str, values: np.ndarray) -> dict[str, float]:
    known = values[~np.isnan(values)]
    return {name: known.mean(), f"{name}_std": known.std(ddof=1) if len(known) > 1 else 0.0} if len(known) else {}
