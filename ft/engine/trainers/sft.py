from collections.abc import Callable
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from ft.engine.data.schedule import Schedule
from ft.engine.events import Stepped
from ft.engine.step import Stepper
from ft.engine.trainers.arguments import step_arguments
from ft.engine.trainers.stepping import OneDevice, SteppingTrainer
from ft.recipes.schema import Recipe


class _Config(OneDevice, SFTConfig):
    pass


class SftTrainer(SteppingTrainer, SFTTrainer):
    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Any,
        stepper: Stepper,
        schedule: Schedule,
        after_step: Callable[[Stepped], None],
    ) -> None:
        arguments = step_arguments(recipe, len(schedule), stepper.model.device.type)
        super().__init__(
            stepper,
            schedule,
            after_step,
            args=_Config(**arguments, dataset_kwargs={"skip_prepare_dataset": True}),
            processing_class=tokenizer,
            # The constructor insists on these two; `get_train_dataloader` uses neither.
            train_dataset=Dataset.from_dict({"step": [1]}),
            data_collator=list,
        )
