"""What the DPO and KTO trainers share."""

from typing import Any

from torch import nn

from ft.engine.trainers.stepping import SteppingTrainer


class PreferenceTrainer(SteppingTrainer):
    seams = (*SteppingTrainer.seams, "_prepare_dataset")

    def preference_options(self, config: Any) -> dict[str, Any]:
        config.disable_dropout = False  # it would silence `lora.dropout`
        return {"args": config, "data_collator": list, "ref_model": _NoReference(self.stepper.model.network.config)}

    def _prepare_dataset(self, dataset: Any, *unused: Any, **also_unused: Any) -> Any:
        return dataset


class _NoReference(nn.Module):
    """Keeps TRL from making a reference of its own. Ours is `Model.as_reference`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
