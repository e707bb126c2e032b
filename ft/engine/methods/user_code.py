"""Loads a recipe's rewards, tools and environments together, so that a file which holds several of them runs once."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType

from ft.engine.core.events import Report
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.judge import Judge
from ft.engine.methods.rewards.load import built_in
from ft.engine.methods.rewards.patience import Patience
from ft.engine.methods.rewards.reward_model import ModelReward
from ft.recipes.schema import Recipe


@dataclass(frozen=True)
class UserCode:
    rewards: Rewards | None = None
    toolbox: Toolbox | None = None

    @classmethod
    def of(cls, recipe: Recipe, report: Report, media: tuple[str, ...] = ()) -> "UserCode":
        grpo, modules = recipe.grpo, dict[str, ModuleType]()
        toolbox = Toolbox(grpo, modules) if grpo.has_tools else None
        makers = {"model": partial(ModelReward, recipe, report, media if grpo.show_media else ()), "judge": Judge}
        asking = {place: each for place, each in enumerate(grpo.rewards) if each.name in tuple(makers)}
        scorers = {place: built_in(makers[str(x.name)], str(x.name), x.args) for place, x in asking.items()}  # type: ignore[arg-type, var-annotated]
        entries = grpo.rewards + (toolbox.rewards if toolbox else [])
        code = cls(Rewards(entries, None, modules, scorers, shows_media=grpo.show_media) if entries else None, toolbox)
        code.wait_with(Patience(grpo.timeout_seconds, report))
        return code

    @property
    def reward_models(self) -> list[ModelReward]:
        scorers = self.rewards.scorers.values() if self.rewards else ()
        return [each for each in scorers if isinstance(each, ModelReward)]

    def end_processes(self) -> None:
        if self.toolbox:
            self.toolbox.end_processes()

    def wait_with(self, patience: Patience) -> None:
        for part in (self.rewards, self.toolbox):
            if part:
                part.patience = patience
