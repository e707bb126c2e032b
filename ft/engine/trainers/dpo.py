from typing import Any

from trl import DPOConfig, DPOTrainer

from ft.engine.trainers.preference import PreferenceTrainer
from ft.engine.trainers.stepping import OneDevice


class _Config(OneDevice, DPOConfig):
    pass


class DpoTrainer(PreferenceTrainer, DPOTrainer):
    def own_options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.preference_options(_Config(**arguments))
