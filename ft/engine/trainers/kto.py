from typing import Any

from trl import KTOConfig, KTOTrainer

from ft.engine.trainers.preference import PreferenceTrainer
from ft.engine.trainers.stepping import OneDevice


class _Config(OneDevice, KTOConfig):
    pass


class KtoTrainer(PreferenceTrainer, KTOTrainer):
    def own_options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # TRL's own KL estimate demands these two. Neither reaches our steps.
        demanded = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
        return self.preference_options(_Config(**arguments | demanded))
