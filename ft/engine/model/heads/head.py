"""The interface of a model's head. The head `name` is the class `NameHead` in `name.py`."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ft.engine.core.batch import Batch
from ft.engine.core.plan import Route
from ft.recipes.schema import Model as ModelSettings


class SavedSettings(NamedTuple):
    """What a saved config needs beyond a language model's: at its top level, and in its text config."""

    top: dict[str, Any]
    text: dict[str, Any]


class Head:
    """Turns last hidden states into one value for each supervised token. It holds no weights of its own."""

    name: ClassVar[str]
    description: ClassVar[str]  # of a model with this head, for messages
    peft_task: ClassVar[str]
    hub_task: ClassVar[str]
    writes_text: ClassVar[bool] = False
    load_options: ClassVar[dict[str, Any]] = {}  # for `from_pretrained`
    new_weights: ClassVar[tuple[str, ...]] = ()  # which a language model's checkpoint lacks; they start at zero
    unused_weights: ClassVar[tuple[str, ...]] = ()  # which it has, and this head does not load

    def layer(self, network: Any) -> Any:
        """The output layer."""
        raise NotImplementedError

    def auto_class(self, config: Any, *, with_towers: bool = False) -> Any:
        """The class whose `from_pretrained` loads a checkpoint with this head."""
        raise NotImplementedError

    def skeleton(self, config: Any, settings: ModelSettings) -> Any:
        """The model on the meta device. It may change `config` to describe this head."""
        raise NotImplementedError

    def values(self, network: Any, route: Route, features: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The float32 value of each supervised token, from the `features` at the batch's sources."""
        raise NotImplementedError

    def plain_outputs(self, network: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The outputs of the unchanged model as [rows, length, width]."""
        raise NotImplementedError

    def plain_values(self, outputs: Tensor, ids: Tensor, is_supervised: Tensor) -> Tensor:
        """What `values` must give, from `plain_outputs`."""
        raise NotImplementedError

    def is_saved_with(self, config: Any) -> bool:
        """Whether a checkpoint has this head in place of a language model's."""
        return False

    def is_on(self, network: Any) -> bool:
        """Whether a model has this head in place of a language model's."""
        return False

    def features(self, network: Any, route: Route, inputs: dict[str, Any]) -> Tensor:
        """Runs the layers, and gives what this head takes at each place."""
        return network.base_model(**inputs).last_hidden_state

    def with_sources(self, batch: Batch) -> Batch:
        """The batch with the places that this head reads as its sources."""
        return batch

    def prepare_tokenizer(self, tokenizer: Any, template_args: dict[str, Any]) -> None:
        """Changes the tokenizer, if this head needs that."""

    def prepare(self, network: Any, config: Any, missing: Collection[str]) -> None:
        """Finishes a loaded model. `missing` names the weights that its checkpoint lacked."""

    def saved_settings(self, config: Any, tokenizer: Any) -> SavedSettings:
        return SavedSettings({}, {})

    def usage(self, config: Any, prompt: str | list[dict[str, Any]]) -> str | None:
        """Python code for the model card, unless transformers' pipeline is the way to call the model."""
        return None
