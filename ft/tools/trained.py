"""A model as the commands load and ask it: a run's tuned model with the one that it started from, or any other."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ft.backends.hardware import Hardware
from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.plan import Route
from ft.engine.core.task import Task
from ft.engine.data.render import Renderer
from ft.engine.data.tasks import find_task
from ft.engine.data.template import ChatTemplate
from ft.engine.data.transcript import Transcript
from ft.engine.device.detect import detect
from ft.engine.methods.episodes.play import Player
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.model.base import Base, inspect_base
from ft.engine.model.lineage import origin_of
from ft.engine.model.load import load_model
from ft.engine.model.model import Model
from ft.engine.model.origin import checked_spec, find_model, tuned_spec
from ft.engine.model.save import write_as_model
from ft.engine.model.source import SourceModel
from ft.engine.plan.dtype import choose_dtype
from ft.engine.plan.frozen import inference_route, streams_for_inference
from ft.engine.store.adapter import ADAPTER_CONFIG
from ft.engine.store.prompts import PromptDigests
from ft.engine.store.run import StoredRun
from ft.engine.store.spec import ModelSpec
from ft.engine.train.history import corpus_of, prompts_of_model, prompts_of_run
from ft.errors import UserError
from ft.recipes.schema import Engine
from ft.tools.options import Side
from ft.tools.stored import Named, short_name


@dataclass
class Trained:
    spec: ModelSpec
    report: Report
    run: StoredRun | None = None

    @classmethod
    def open(cls, model: Named, report: Report) -> "Trained":
        """A run computes in its own dtype. On a CPU, so does any other model that is stored in float32."""
        if not isinstance(model, str):
            return cls(tuned_spec(model, checked_spec(model, report), report), report, model)
        spec = find_model(model, report)
        keeps_float32 = SourceModel(spec.weights).is_float32 and detect("auto").device == "cpu"
        return cls(spec.with_weights(dtype="float32") if keeps_float32 else spec, report)

    @classmethod
    def at(cls, run: StoredRun, started: ModelSpec, step: int | None, scratch: Path, report: Report) -> "Trained":
        """The run's model, or the checkpoint of `step`, written to `scratch`. `started` is the model that it trains."""
        if step is None:
            return cls(tuned_spec(run, started, report), report, run)
        write_as_model(run.path, step, scratch, trust_remote_code=started.weights.trust_remote_code)
        if is_damaged := run.model_damage():
            run.trust.require("template")
        with_tokenizer = started if is_damaged else started.after_training(run.folder.model)
        inspect_base(with_tokenizer).save_preprocessing(scratch)
        return cls(started.after_training(scratch), report, run)

    def with_media(self, media: tuple[str, ...]) -> "Trained":
        return replace(self, spec=replace(self.spec, media=self.spec.media or media))

    def bare_base(self) -> "Trained":
        """A run's base model with its own tokenizer, on the run's device and in its dtype."""
        assert self.run is not None
        weights = checked_spec(self.run, self.report, loads_base=True).weights
        spec = ModelSpec(weights, media=self.spec.media, layout=self.spec.layout)
        arguments = {} if weights.chat_template else weights.template_args
        spec = spec.with_plain_tokenizer().with_weights(template_args=arguments, dtype=self.dtype)
        base = Trained(spec, self.report)
        base.hardware = self.hardware
        return base

    def require_text(self, what: str) -> None:
        """Refuses a model that writes none. `what` is the command or flag that needs it."""
        if not (head := self.base.head).writes_text:
            fix = "`ft predict` scores rows with it, and `ft export --format merged` writes it for transformers"
            raise UserError(self.place, f"this is {head.description}, so {what} cannot take it", fix)

    @property
    def place(self) -> str:
        """Its folder, or its name on the Hub."""
        return str(self.run.path if self.run else self.spec.saved_adapter or self.spec.weights.name)

    @property
    def name(self) -> str:
        return short_name(self.run or self.place)

    @property
    def identity(self) -> object:
        """Tells this model from any other."""
        return (self.run.record["id"], self.run.fingerprint) if self.run else origin_of(self.spec)

    @cached_property
    def base(self) -> Base:
        """The config of the tuned model's frozen part, and its own tokenizer."""
        return inspect_base(self.spec)

    @property
    def template(self) -> ChatTemplate | None:
        return self.base.template

    @cached_property
    def task(self) -> Task:
        """If the run has stored none, it is found in the rows again, unless those have changed."""
        run = self.run
        if not run or run.record["has_task"]:
            return self.base.task
        data = run.recipe.data.model_copy(update={"bad_rows": "skip"})
        try:
            corpus = corpus_of(run, self.base, lambda event: None, run.recipe.model_copy(update={"data": data}))
        except UserError:
            corpus = None
        if corpus and corpus.digest == run.record.get("data"):
            return find_task(self.base.task, run.recipe, corpus, self.report)
        lost = "So a system prompt that only its rows had is not used"
        self.report(Notice(f"The data of {run.path} has changed or is gone, and run.json has no task. {lost}."))
        return self.base.task

    @cached_property
    def prompts(self) -> PromptDigests:
        """What it was trained on, with the runs under it."""
        if self.run:
            return prompts_of_run(self.run, self.base, self.report)
        return prompts_of_model(self.spec, self.base, self.report)

    @cached_property
    def renderer(self) -> Renderer:
        return self.base.renderer if self.task is self.base.task else self.base.renderer.with_task(**vars(self.task))

    @cached_property
    def hardware(self) -> Hardware:
        return detect("cpu" if self.run and self.run.recipe.engine.device == "cpu" else "auto")

    @cached_property
    def dtype(self) -> str:
        return str(choose_dtype(self.spec.weights.dtype, self.hardware, self.base.facts().overflows_in_float16).choice)

    @cached_property
    def streams_weights(self) -> bool:
        engine = self.run.recipe.engine if self.run else Engine()
        return streams_for_inference(self.base, self.hardware, self.dtype, engine)

    @cached_property
    def untuned(self) -> ModelSpec:
        """The model as the run found it. Any other model is itself without its adapter."""
        if not self.run:
            return replace(self.spec, adapter=None)
        started = checked_spec(self.run, self.report, loads_base=True, loads_adapter=True)
        spec = replace(started.before_training(Path(str(self.spec.tokenizer))), media=self.spec.media)
        if (adapter := spec.saved_adapter) and not (adapter / ADAPTER_CONFIG).exists():
            if not self.run.accept_changes:
                fix = "put it back; or add `--accept-changes` to take the model without it for the base"
                raise UserError(str(adapter), "the adapter that this run started from is gone", fix)
            return replace(spec, adapter=None)
        return spec

    @cached_property
    def base_as_found(self) -> Base:
        """`base` for `untuned`."""
        if self.untuned.weights == self.spec.weights:
            return replace(self.base, spec=self.untuned)
        return replace(inspect_base(self.untuned), modality=self.base.modality)

    def load(self, side: Side, device: str | None = None, dtype: str | None = None, weights: Any = None) -> Model:
        base = self.base_as_found if side == "base" else self.base
        self.report(
            Working(f"Loading the {side} model of {self.name}" if self.run else f"Loading {base.settings.name}")
        )
        streams = weights is None and device in (None, self.hardware.device) and self.streams_weights
        device, dtype = device or self.hardware.device, dtype or self.dtype
        return load_model(base, device, dtype, trains=False, weights=weights, streams=streams)

    def new_toolbox(self) -> Toolbox | None:
        """The tools that the run called in training."""
        if not (self.run and self.run.recipe.grpo.has_tools):
            return None
        self.run.trust.require("tools")
        return Toolbox(self.run.recipe.grpo, {})

    def player(self, toolbox: Toolbox, context: int) -> Player:
        """Plays episodes as the run did, on an engine whose rows hold `context` tokens."""
        assert self.run is not None
        return Player(toolbox, Transcript(self.renderer), self.run.recipe.grpo, context)

    def fastest_route(self, model: Model, *, may_join: bool = True) -> Route:
        """A run whose rows were so long that it took them in tiles does so here too."""
        trained_on = (self.run.record.get("route") or {}) if self.run else {}
        tiles = trained_on["mlp_tokens"] if trained_on.get("tiled") else None
        return inference_route(model, self.base.facts(), self.hardware, may_join=may_join, tiles=tiles)
