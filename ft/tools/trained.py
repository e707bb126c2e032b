"""A run's two models, the one that it found and the one that it made, with the tokenizer that it trained with."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ft.backends.hardware import Hardware
from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.plan import Route
from ft.engine.core.task import Task
from ft.engine.data.calls import CallReader
from ft.engine.data.tasks import find_task
from ft.engine.data.template import ChatTemplate
from ft.engine.device.detect import detect
from ft.engine.methods.episodes.play import Player
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.model.base import Base, inspect_base, stored_head
from ft.engine.model.legacy import report_differences, stored_adapter
from ft.engine.model.lineage import Lineage, origin_of
from ft.engine.model.load import load_model
from ft.engine.model.model import Model
from ft.engine.model.origin import ADAPTER_CONFIG, resolve_origin
from ft.engine.model.save import write_as_model
from ft.engine.model.source import SourceModel
from ft.engine.plan.dtype import choose_dtype
from ft.engine.plan.frozen import inference_route
from ft.engine.store.folder import RunFolder
from ft.engine.train.job import episode_transcript, load_corpus
from ft.errors import UserError
from ft.recipes.methods import METHODS
from ft.recipes.schema import Lora, Recipe
from ft.tools.prompts import Framing, Prompter, training_framing
from ft.tools.stored import StoredRun

GENERATION_CONFIG = "generation_config.json"
Side = Literal["base", "tuned"]
SIDES: tuple[Side, Side] = ("base", "tuned")


def checked_recipe(run: StoredRun, report: Report, *, loads_base: bool, loads_adapter: bool = False) -> Recipe:
    """The run's recipe, once what it stands on has been held against its record. A change is refused if the command
    loads that part, as it always does the base of an adapter."""
    lineage, lora = Lineage(run.path, run.record, run.accept_changes, report), run.recipe.lora
    model = lineage.checked_base(run.recipe.model, is_needed=loads_base or bool(lora))
    if lora and lora.start_from:
        lineage.check("adapter", lora.start_from, is_needed=loads_adapter)
    return run.recipe.model_copy(update={"model": model})


@dataclass
class Trained:
    """`folder` holds what the run made: its `model/`, or a checkpoint written out in that form."""

    recipe: Recipe
    folder: Path
    report: Report
    media: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: StoredRun, report: Report, recipe: Recipe) -> "Trained":
        folder = run.finished_model()
        if damage := run.folder.model_damage():
            fix = "If you did not change it, run the recipe again to restore it."
            report(Notice(f"{folder} is not as the run left it: {damage}. {fix}"))
        if run.record["status"] != "finished":
            report(Notice(f"This run is {run.record['status']}, so the model is the one from when it last finished."))
        return cls(recipe, folder, report, run.media)

    @classmethod
    def at_checkpoint(cls, run: StoredRun, step: int, scratch: Path, report: Report, recipe: Recipe) -> "Trained":
        write_as_model(run.path, step, scratch, trust_remote_code=recipe.model.trust_remote_code)
        has_model = not run.folder.model_damage()
        finished = cls(recipe, run.folder.model, lambda event: None, run.media)
        (finished.base if has_model else inspect_base(recipe, run.media)).save_preprocessing(scratch)
        return cls(recipe, scratch, report, run.media)

    @cached_property
    def base(self) -> Base:
        """The config of the tuned model's frozen part, and the run's own tokenizer."""
        base = self._inspect(self.recipe.model.name if self.recipe.lora else str(self.folder))
        if base.is_legacy:
            report_differences(self.recipe, base, stored_adapter(self._run), self.report)
        return base

    @cached_property
    def template(self) -> ChatTemplate | None:
        tokenizer = self.base.tokenizer
        return ChatTemplate(tokenizer, self.recipe.model.template_args) if tokenizer.chat_template else None

    @cached_property
    def framing(self) -> Framing:
        framing = training_framing(self.recipe, has_template=bool(self.template), report=self.report)
        tools = (self._run.record() or {}).get("tools") or None
        return replace(framing, is_chat=True, tools=tools, uses_tools=True) if self.recipe.grpo.has_tools else framing

    @cached_property
    def task(self) -> Task:
        return Task(
            **asdict(self.framing),
            choices=self.closed_answers or [],
            stop_tokens=self.stop_tokens,
            template_args=self.recipe.model.template_args,
            control_tokens=self.recipe.data.control_tokens,
            json_as_text=self.recipe.data.json_as_text,
        )

    @cached_property
    def prompter(self) -> Prompter:
        base = self.base
        return Prompter(base.tokenizer, self.template, self.recipe.data.control_tokens, base.media)

    @cached_property
    def call_reader(self) -> CallReader:
        assert self.template is not None
        return CallReader(self.template)

    @cached_property
    def closed_answers(self) -> list[str] | None:
        """The run's answers, if they are a closed set. An earlier run did not record them."""
        if "answers" in (record := self._run.record() or {}):
            return record["answers"]
        try:
            rows = load_corpus(self.recipe, self.base, lambda event: None).train
            return find_task(Task(), self.recipe, rows, self.report).choices or None
        except UserError:
            self.report(
                Notice("The run's data can no longer be read, so ft cannot tell whether its answers are labels.")
            )
            return None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        own = self.folder / GENERATION_CONFIG
        base = SourceModel(self.base.settings)
        return json.loads(own.read_text(encoding="utf-8")) if own.exists() else base.json(GENERATION_CONFIG)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The end of a turn comes first, because some programs read only one."""
        stated = self.generation_config.get("eos_token_id")
        tokens = [
            self._end_of_turn,
            *(stated if isinstance(stated, list) else [stated]),
            self.base.tokenizer.eos_token_id,
        ]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    @cached_property
    def hardware(self) -> Hardware:
        return detect("cpu" if self.recipe.engine.device == "cpu" else "auto")

    @cached_property
    def dtype(self) -> str:
        return str(choose_dtype(self.recipe.model.dtype, self.hardware, self.base.facts().overflows_in_float16).choice)

    @cached_property
    def started_from(self) -> str | None:
        """The adapter that the run went on from, if it is still there."""
        adapter = self.recipe.lora and self.recipe.lora.start_from
        if adapter and not Path(adapter, ADAPTER_CONFIG).exists():
            self.report(Notice(f"The run started from {adapter}, which is gone, so `base` is the model without it."))
            return None
        return adapter or None

    def load(self, side: Side, device: str | None = None, dtype: str | None = None, weights: Any = None) -> Model:
        lora, base = self.recipe.lora, self.base
        if lora and side == "tuned":
            lora = Lora(start_from=str(self.folder))
        elif lora:
            # A new adapter changes nothing, and lets the weights load as they did in training.
            targets = "all-linear" if lora.start_from else lora.targets
            lora = Lora(r=1, targets=targets, train_tokens=[], start_from=self.started_from)
        elif side == "base":
            base = replace(self._inspect(self.recipe.model.name), modality=base.modality)
        self.report(Working(f"Loading the {side} model"))
        recipe = self.recipe.model_copy(update={"model": base.settings, "lora": lora})
        where = device or self.hardware.device, dtype or self.dtype
        return load_model(recipe, base, *where, self._end_of_turn, trains=False, weights=weights)

    def player(self, toolbox: Toolbox, context: int) -> Player:
        """Plays episodes as the run did, on an engine whose rows hold `context` tokens."""
        return Player(toolbox, episode_transcript(self.recipe, self.base, toolbox), self.recipe.grpo, context)

    def fastest_route(self, model: Model, *, may_join: bool = True) -> Route:
        return inference_route(model, self.base.facts(), self.hardware, may_join=may_join)

    @property
    def _end_of_turn(self) -> int | None:
        return self.template.end_of_turn_id if self.template else None

    @property
    def _run(self) -> RunFolder:
        return RunFolder(Path(str(self.recipe.output)))

    def _inspect(self, name: str) -> Base:
        if Path(name).is_absolute() and not Path(name).is_dir():
            stored = Path(str(self.recipe.output), "recipe.yaml")
            fix = f"put it back, or give its new place as `model.name` in {stored}"
            raise UserError(name, "the model that this run started from is gone", fix)
        # The saved tokenizer already has the template and the added tokens. `inspect_base` takes it from `start_from`.
        revision = self.recipe.model.revision if name == self.recipe.model.name else None
        own: dict[str, object] = {"name": name, "revision": revision, "chat_template": None, "add_tokens": []}
        model = self.recipe.model.model_copy(update=own)
        recipe = self.recipe.model_copy(update={"model": model, "lora": Lora(start_from=str(self.folder))})
        base = inspect_base(recipe, self.media)
        return replace(base, is_legacy=self._run.is_legacy(), modality=base.modality.frozen())


class Untrained(Trained):
    """A model that is no run's result, or an adapter on one, behind the same calls."""

    @classmethod
    def under(cls, run: Trained) -> "Untrained":
        """A run's base model with its own tokenizer, on the run's device and in its dtype."""
        settings = run.recipe.model.model_copy(update={"chat_template": None, "add_tokens": []})
        recipe = run.recipe.model_copy(update={"model": settings, "lora": False})
        base = cls(recipe, Path(settings.name), run.report, run.media)
        base.hardware, base.dtype = run.hardware, run.dtype
        return base

    @cached_property
    def base(self) -> Base:
        return inspect_base(self.recipe, self.media)

    @cached_property
    def framing(self) -> Framing:
        return Framing(bool(self.template), None)

    @cached_property
    def closed_answers(self) -> None:
        return None

    def load(self, side: Side, device: str | None = None, dtype: str | None = None, weights: Any = None) -> Model:
        self.report(Working(f"Loading {self.recipe.model.name}"))
        recipe = self.recipe if side == "tuned" else self.recipe.model_copy(update={"lora": False})
        where = device or self.hardware.device, dtype or self.dtype
        return load_model(recipe, self.base, *where, self._end_of_turn, trains=False, weights=weights)


def open_model(opened: StoredRun | Recipe, report: Report, *, loads_base: bool) -> tuple[Trained, object]:
    """What `open_run_or_model` found, and a value that tells it from any other model."""
    if isinstance(opened, StoredRun):
        recipe = checked_recipe(opened, report, loads_base=loads_base, loads_adapter=loads_base)
        return Trained.of(opened, report, recipe), (opened.record.get("id"), opened.fingerprint)
    recipe = resolve_origin(opened, report)
    recipe = recipe if recipe.lora and recipe.lora.start_from else recipe.model_copy(update={"lora": False})
    head = stored_head(recipe).name
    recipe = recipe.model_copy(update={"method": next(x.name for x in METHODS.values() if x.head == head)})
    return Untrained(recipe, Path(opened.model.name), report), origin_of(recipe)
