"""A model as a value: all that loading it and asking it takes. A run keeps its own in run.json."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from ft.engine.core.task import Task
from ft.engine.store.adapter import Outline
from ft.recipes.schema import Lora, Model, Recipe, method_of

# What a held-out share is drawn from. Under `row`, prompts are not looked at, and no row is left out of a score.
SplitBy = Literal["prompt", "row"]


@dataclass(frozen=True)
class WeightLayout:
    """Which weights are quantized and trained, where no key of the recipe says. A run keeps it from start to end."""

    quantizes_experts: bool = True  # under `model.quantize`
    freezes_towers: bool = True  # when every weight is trained
    saves_checkpoint_names: bool = True  # an adapter is saved for the checkpoint's own class, not for its text model
    outline: Outline | None = None  # a new adapter's exact layers and ranks, in place of `lora.targets`


@dataclass(frozen=True)
class Unfrozen:
    """What is trained of the text model, where it has no adapter."""

    layers: list[int] | None = None
    modules: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, recipe: Recipe) -> "Unfrozen":
        return cls(recipe.train.only_layers, recipe.train.only_modules)

    def __str__(self) -> str:
        return "every weight" if self.is_everything else "some of its weights"

    @property
    def is_everything(self) -> bool:
        return self.layers is None and not self.modules


@dataclass(frozen=True)
class ModelSpec:
    weights: Model
    adapter: Lora | None = None  # a new one, unless it has `start_from`
    head: str | None = None  # None: the one that the files were saved with
    media: tuple[str, ...] = ()
    vision: str = "frozen"  # `train.vision`
    unfrozen: Unfrozen = field(default_factory=Unfrozen)
    tokenizer: str | None = None  # a folder whose tokenizer and processor replace the model's own
    layout: WeightLayout = WeightLayout()
    task: Task = field(default_factory=lambda: Task(is_chat=True))

    @classmethod
    def of(cls, recipe: Recipe) -> "ModelSpec":
        """The model that a resolved recipe trains. Its task has only what the recipe states."""
        data = recipe.data
        first = data.train[0]
        task = Task(
            is_chat=bool(data.chat if first.chat is None else first.chat),
            system=data.system if first.system is None else first.system,
            template_args=recipe.model.template_args,
            control_tokens=data.control_tokens,
            json_as_text=data.json_as_text,
        )
        spec = cls(recipe.model, recipe.lora or None, method_of(recipe).head, task=task)
        return replace(spec, vision=recipe.train.vision, unfrozen=Unfrozen.of(recipe))

    @classmethod
    def from_json(cls, values: Any) -> "ModelSpec":
        return TypeAdapter(cls).validate_python(values)

    def as_json(self) -> dict[str, Any]:
        return TypeAdapter(ModelSpec).dump_python(self, mode="json", fallback=str)

    @property
    def saved_adapter(self) -> Path | None:
        return Path(self.adapter.start_from) if self.adapter and self.adapter.start_from else None

    def with_weights(self, **settings: Any) -> "ModelSpec":
        return replace(self, weights=self.weights.model_copy(update=settings))

    def with_plain_tokenizer(self) -> "ModelSpec":
        """Without the recipe's changes to the tokenizer."""
        return self.with_weights(chat_template=None, add_tokens=[], add_special_tokens=[], special_tokens={})

    def before_training(self, folder: Path) -> "ModelSpec":
        """The model as a run found it, with the tokenizer that the run saved in `folder`."""
        adapter = Lora(start_from=str(self.saved_adapter)) if self.saved_adapter else None
        spec = replace(self, adapter=adapter, tokenizer=str(folder), vision="frozen", unfrozen=Unfrozen())
        return spec.with_plain_tokenizer()  # the saved one has the changes

    def after_training(self, folder: Path) -> "ModelSpec":
        """The model that a run saved in `folder`."""
        spec = self.before_training(folder)
        if self.adapter:
            return replace(spec, adapter=Lora(start_from=str(folder)))
        return spec.with_weights(name=str(folder), revision=None)
