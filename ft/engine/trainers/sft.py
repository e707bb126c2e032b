from typing import Any

from trl import SFTConfig, SFTTrainer

from ft.engine.trainers.stepping import OneDevice, SteppingTrainer


class _Config(OneDevice, SFTConfig):
    pass


class SftTrainer(SteppingTrainer, SFTTrainer):
    def own_options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"args": _Config(**arguments, dataset_kwargs={"skip_prepare_dataset": True}), "data_collator": list}
