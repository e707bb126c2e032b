"""What is known of the base model before its weights are loaded."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ft.engine.core.facts import ModelFacts
from ft.engine.core.task import Task
from ft.engine.data.media import Media
from ft.engine.data.media_text import parts_prelude
from ft.engine.data.render import Renderer
from ft.engine.data.template import ChatTemplate
from ft.engine.model.context import context_length
from ft.engine.model.describe import describe_layer
from ft.engine.model.families.lookup import family_of
from ft.engine.model.heads.head import Head
from ft.engine.model.heads.lookup import head_named, head_on, saved_head
from ft.engine.model.hub import explaining_load_errors, hub_options
from ft.engine.model.modalities import media_needed, open_modality
from ft.engine.model.modality import NO_MODALITY, Modality
from ft.engine.model.published import is_bitsandbytes, stored_bits, take_published_format, unquantized_share
from ft.engine.model.source import SourceModel
from ft.engine.model.tokenizer import load_tokenizer
from ft.engine.model.towers import OwnClass, own_class
from ft.engine.store.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Outline, adapter_config, starts_plainly
from ft.engine.store.spec import ModelSpec, WeightLayout
from ft.errors import UserError, brief
from ft.recipes.paths import BUILT_IN_TEMPLATES
from ft.recipes.rates import ModelSize
from ft.recipes.schema import Model, Recipe

GENERATION_CONFIG = "generation_config.json"
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class Base:
    spec: ModelSpec
    config: Any
    tokenizer: Any
    skeleton: Any  # the model on the meta device: its modules and shapes, with no weights
    new_token_ids: list[int]  # of tokens that the base's own tokenizer lacks
    added_token_ids: list[int]  # of tokens that this recipe adds, which have to be trained
    own_class: OwnClass | None = None
    published: dict[str, Any] | None = None  # the `quantization_config` of an FP8, MXFP4 or NVFP4 checkpoint
    modality: Modality = NO_MODALITY
    is_unpacked: bool = False  # such a checkpoint is loaded as ordinary numbers

    @property
    def settings(self) -> Model:
        return self.spec.weights

    @cached_property
    def renderer(self) -> Renderer:
        """For the spec's task, with what only the model's files can tell."""
        task = self.spec.task
        stated = task.stop_tokens or (self.generation_config or self.text_config.to_dict()).get("eos_token_id")
        task = replace(
            task,
            is_chat=task.is_chat and bool(self.tokenizer.chat_template),
            stop_tokens=stated if isinstance(stated, list) else [] if stated is None else [stated],
            template_args=self.settings.template_args,
        )
        return Renderer(self.tokenizer, task, self.media)

    @property
    def template(self) -> ChatTemplate | None:
        return self.renderer.template

    @property
    def task(self) -> Task:
        return self.renderer.task

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """That of the folder which has the tokenizer, or else the model's own."""
        folder = self.spec.tokenizer or self.spec.saved_adapter
        has_own = folder and Path(folder, GENERATION_CONFIG).exists()
        settings = Model(name=str(folder)) if has_own else self.settings
        return SourceModel(settings).json(GENERATION_CONFIG)

    @property
    def media(self) -> Media:
        return self.modality.media

    @property
    def unquantized_layers(self) -> list[str] | None:
        """None leaves it to transformers, which keeps the head."""
        if not (layers := self.modality.unquantized_layers(self.skeleton)):
            return None
        ends = self.skeleton.get_input_embeddings(), self.head.layer(self.skeleton)
        return layers + [name for name, module in self.skeleton.named_modules() if module in ends]

    def save_preprocessing(self, folder: Path) -> None:
        """Writes the tokenizer, its template, and the media's processor."""
        self.tokenizer.save_pretrained(folder)
        self.media.save(folder)

    @property
    def own_paths(self) -> dict[str, str]:
        """From paths in the loaded model to those in the checkpoint's own class, which other tools' patterns name."""
        return self.own_class.to_whole if self.own_class else {}

    @property
    def head(self) -> Head:
        return head_on(self.skeleton)

    @property
    def auto_class(self) -> Any:
        is_whole = bool(self.own_class and self.own_class.whole is self.skeleton)
        return self.head.auto_class(self.config, with_towers=is_whole)

    @property
    def quantizes_experts(self) -> bool:
        return bool(self.settings.quantize) and self.spec.layout.quantizes_experts and not self.is_quantized

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context(self) -> int:
        return context_length(self.text_config)

    @property
    def vocabulary(self) -> int:
        return max([self.text_config.vocab_size, *(token + 1 for token in self.new_token_ids)])

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def stays_packed(self) -> bool:
        if not self.published or self.is_unpacked or self.settings.quantize:
            return False
        return not self.spec.saved_adapter or starts_plainly(self.spec.saved_adapter)

    @property
    def trained_whole(self) -> tuple[str, ...]:
        """The adapter's `modules_to_save`."""
        folder, lora = self.spec.saved_adapter, self.spec.adapter
        if folder and (folder / ADAPTER_CONFIG).exists():
            return tuple(adapter_config(folder).get("modules_to_save") or ())
        return tuple(lora.modules_to_save) if lora else ()

    @property
    def storage(self) -> object:
        """Equal where one checkpoint under one `model.quantize` is loaded as the same tensors."""
        return self.quantizes_experts, self.stays_packed and self.trained_whole

    @property
    def size(self) -> ModelSize:
        parameters = sum(weight.numel() for weight in self.skeleton.parameters())
        return ModelSize(self.text_config.model_type, parameters, self.skeleton.get_input_embeddings().weight.shape[1])

    @property
    def _streaming_problem(self) -> str | None:
        if self.spec.adapter and self.spec.adapter.dora:
            return "does not support `lora.dora`, which reads all weights when it is made"
        if self.is_quantized and not is_bitsandbytes(self.config.quantization_config):
            return "cannot move weights that are quantized in this way"
        return None if decoder_layers(self.skeleton) else "finds no list of layers in this model"

    def facts(self) -> ModelFacts:
        config, family = self.text_config, family_of(self.text_config)
        ends = self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()
        hidden, rope = ends[0].weight.shape[1], getattr(config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        layers = [describe_layer(config, hidden, *each) for each in enumerate(decoder_layers(self.skeleton))]
        # Gemma 4 has a second table, with an embedding for each layer.
        tables = (x for x in self.skeleton.get_decoder().modules() if isinstance(x, torch.nn.Embedding))
        lookups = {end.weight for end in (*ends, *tables) if end is not None}
        tower = self.modality.facts(self.skeleton)
        stored = (self.published if self.stays_packed else getattr(self.config, "quantization_config", None)) or {}
        return ModelFacts(
            parameters=sum(parameter.numel() for parameter in self.skeleton.parameters()),
            layers=tuple(layers),
            hidden=hidden,
            vocabulary=self.vocabulary,
            embedding_parameters=sum(weight.numel() for weight in lookups) + (tower.parameters if tower else 0),
            stored_width=getattr(getattr(self.config, "dtype", None), "itemsize", 4),
            rope_switches_above=switch,
            has_router=hasattr(config, "router_aux_loss_coef"),
            is_quantized=self.is_quantized,
            stored_bits=stored_bits(stored),
            unquantized_share=unquantized_share(
                stored, self.skeleton, self.own_paths, quantizes_experts=self.spec.layout.quantizes_experts
            ),
            overflows_in_float16=family.overflows_in_float16,
            tower=tower,
            largest_layer=max(
                (sum(x.numel() for x in each.parameters()) for each in decoder_layers(self.skeleton)), default=0
            ),
            streaming_problem=self._streaming_problem,
        )


def inspect_recipe(recipe: Recipe, layout: WeightLayout | None = None) -> Base:
    """The model that a resolved recipe trains, with the media that its keys or rows call for."""
    media = media_needed(recipe, _read_config(recipe.model))
    base = inspect_base(replace(ModelSpec.of(recipe), media=media, layout=layout or WeightLayout()))
    return replace(base, is_unpacked=not recipe.lora or recipe.trl.use_vllm)  # its weights are changed


def inspect_base(spec: ModelSpec) -> Base:
    settings = spec.weights
    adapter = spec.saved_adapter
    config = _read_config(settings)
    tokenizer = _read_tokenizer(settings)
    known = len(tokenizer)
    published = take_published_format(config, settings)
    head = _head_for(spec, config)
    skeleton = head.skeleton(config, settings)
    own = own_class(config, skeleton)
    with explaining_load_errors(settings):
        modality = open_modality(spec, config, hub_options(settings))
    if own and spec.media:
        own = OwnClass(own.whole, own.whole)
    elif own and adapter:
        own = own.holding(Outline.of(adapter).shapes if (adapter / ADAPTER_WEIGHTS).exists() else ())
    folder = spec.tokenizer or adapter
    if folder and Path(folder, "tokenizer_config.json").exists():  # it holds the adapter's template and tokens
        tokenizer = _read_tokenizer(Model(name=str(folder), trust_remote_code=settings.trust_remote_code))
    elif modality.media.chat_template:
        tokenizer.chat_template = modality.media.chat_template
    inherited = len(tokenizer)
    with explaining_load_errors(settings):
        _customise(tokenizer, settings, modality.media)
    head.prepare_tokenizer(tokenizer, settings.template_args)
    if adapter and len(tokenizer) > inherited:
        fix = "remove the new tokens under `model`, or `model.chat_template`; or start a new adapter"
        cause = "new tokens need trained embeddings, which this adapter has no place for"
        raise UserError("lora.start_from", cause, fix)
    # A tokenizer may already reach past the embeddings. Those rows are made with the new ones, so they count as new.
    first = min(known, config.get_text_config().vocab_size)
    new = list(range(first, len(tokenizer))) if len(tokenizer) > known else []
    added = new if len(tokenizer) > inherited else []
    return Base(spec, config, tokenizer, own.loaded if own else skeleton, new, added, own, published, modality)


def _read_config(settings: Model) -> Any:
    with explaining_load_errors(settings):
        return AutoConfig.from_pretrained(settings.name, **hub_options(settings))


def _read_tokenizer(settings: Model) -> Any:
    with explaining_load_errors(settings):
        tokenizer = load_tokenizer(settings.name, **hub_options(settings))
    has_no_words = len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1
    if has_no_words and not tokenizer("the a", add_special_tokens=False)["input_ids"][1:]:
        raise UserError("model.name", f"{settings.name} has no tokenizer", "save the model's tokenizer in its folder")
    return tokenizer


def _head_for(spec: ModelSpec, config: Any) -> Head:
    """A language model can get another head, but not the other way round."""
    adapter = spec.saved_adapter
    saved = saved_head(config, adapter_config(adapter) if adapter and (adapter / ADAPTER_CONFIG).exists() else None)
    head = head_named(spec.head) if spec.head else saved
    if saved is not head and not saved.writes_text:
        cause = f"{adapter or spec.weights.name} is {saved.description}"
        raise UserError("model.name", cause, "choose a language model; GRPO takes this one as its `model` reward")
    return head


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks: the list of modules that holds the most weights."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=[]))


def _set_roles(tokenizer: Any, tokens: dict[str, str]) -> None:
    """A tokenizer that opened each text with its BOS opens it with the new one."""
    before = tokenizer.bos_token_id
    opens_with_bos = before is not None and tokenizer("a")["input_ids"][:1] == [before]
    tokenizer.add_special_tokens(tokens)
    if opens_with_bos and tokenizer.bos_token_id != before:
        tokenizer.add_bos_token = True  # which makes the rule anew


def _customise(tokenizer: Any, settings: Model, media: Media) -> None:
    if settings.chat_template in BUILT_IN_TEMPLATES:
        file = resources.files("ft.engine.data") / "templates" / f"{settings.chat_template}.jinja"
        tokenizer.chat_template = parts_prelude(tokenizer, media) + file.read_text(encoding="utf-8")
        missing = [token for token in _CHATML_TOKENS if token not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens(missing, special_tokens=True)
    elif settings.chat_template:
        try:
            tokenizer.chat_template = Path(settings.chat_template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            fix = "give a .jinja file in UTF-8"
            cause = f"cannot read {settings.chat_template} ({brief(error)})"
            raise UserError("model.chat_template", cause, fix) from None
    vocabulary = tokenizer.get_vocab() if settings.add_tokens else {}
    tokenizer.add_tokens([token for token in settings.add_tokens if token not in vocabulary])
    tokenizer.add_tokens(settings.add_special_tokens, special_tokens=True)
    if settings.special_tokens:
        _set_roles(tokenizer, dict(settings.special_tokens.items()))
    source = str(tokenizer.chat_template or "")
    for name in settings.template_args:
        if not re.search(rf"\b{re.escape(name)}\b", source):
            cause = "the chat template never reads this, so it would have no effect"
            raise UserError(f"model.template_args.{name}", cause, "remove it")
