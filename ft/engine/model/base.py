"""What is known of the base model before its weights are loaded."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from ft.engine.core.facts import ModelFacts
from ft.engine.data.media import Media
from ft.engine.model.adapter_files import Outline
from ft.engine.model.describe import describe_layer
from ft.engine.model.families.lookup import family_of
from ft.engine.model.heads.head import Head
from ft.engine.model.heads.lookup import head_named, head_on, saved_head
from ft.engine.model.hub import is_offline
from ft.engine.model.modalities import media_needed, open_modality
from ft.engine.model.modality import NO_MODALITY, Modality
from ft.engine.model.origin import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config
from ft.engine.model.published import stored_bits, take_dequantized_format, unquantized_share
from ft.engine.model.towers import OwnClass, own_class
from ft.errors import UserError, brief
from ft.recipes.paths import BUILT_IN_TEMPLATES
from ft.recipes.schema import Model, Recipe, method_of

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_UNKNOWN_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Base:
    settings: Model
    config: Any
    tokenizer: Any
    skeleton: Any  # the model on the meta device: its modules and shapes, with no weights
    new_token_ids: list[int]  # of tokens that the base's own tokenizer lacks
    added_token_ids: list[int]  # of tokens that this recipe adds, which have to be trained
    own_class: OwnClass | None = None
    dequantized_from: dict[str, Any] | None = None  # the `quantization_config` of an FP8 or MXFP4 checkpoint
    is_legacy: bool = False  # for a run that an earlier ft started: see `legacy.py`
    legacy_adapter: Outline | None = None  # of such a run, when it resumes
    modality: Modality = NO_MODALITY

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
    def head(self) -> Head:
        return head_on(self.skeleton)

    @property
    def auto_class(self) -> Any:
        is_whole = bool(self.own_class and self.own_class.whole is self.skeleton)
        return self.head.auto_class(self.config, with_towers=is_whole)

    @property
    def quantizes_experts(self) -> bool:
        return bool(self.settings.quantize) and not (self.is_quantized or self.is_legacy)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context(self) -> int:
        names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
        stated = (getattr(self.text_config, name, None) for name in names)
        return next((length for length in stated if isinstance(length, int) and length > 1), _UNKNOWN_CONTEXT)

    @property
    def vocabulary(self) -> int:
        return max([self.text_config.vocab_size, *(token + 1 for token in self.new_token_ids)])

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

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
            stored_bits=stored_bits(self.config),
            unquantized_share=unquantized_share(self.config, self.skeleton, quantizes_experts=not self.is_legacy),
            overflows_in_float16=family.overflows_in_float16,
            tower=tower,
        )


def inspect_base(recipe: Recipe, media: Sequence[str] | None = ()) -> Base:
    """`media` names what the model is to take beside text. With None, the recipe and its rows decide."""
    settings = recipe.model
    with explaining_load_errors(settings):
        config = AutoConfig.from_pretrained(settings.name, **hub_options(settings))
        tokenizer = AutoTokenizer.from_pretrained(settings.name, **hub_options(settings))
    has_no_words = len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1
    if has_no_words and not tokenizer("the a", add_special_tokens=False)["input_ids"][1:]:
        raise UserError("model.name", f"{settings.name} has no tokenizer", "save the model's tokenizer in its folder")
    dequantized_from = take_dequantized_format(config, settings.name)
    known, adapter = len(tokenizer), recipe.lora and recipe.lora.start_from
    head = head_named(method_of(recipe).head)
    stored = _saved_head(config, adapter or None)
    if stored is not head and not stored.writes_text:
        cause = f"{adapter or settings.name} is {stored.description}"
        raise UserError("model.name", cause, "choose a language model; GRPO takes this one as its `model` reward")
    skeleton = head.skeleton(config, settings)
    own = own_class(config, skeleton)
    media = media_needed(recipe, config) if media is None else media
    with explaining_load_errors(settings):
        modality = open_modality(media, recipe, config, hub_options(settings))
    if own and media:
        own = OwnClass(own.whole, own.whole)
    elif own and adapter:
        own = own.holding(Outline.of(Path(adapter)).shapes if Path(adapter, ADAPTER_WEIGHTS).exists() else ())
    if adapter and Path(adapter, "tokenizer_config.json").exists():  # it holds the adapter's template and tokens
        with explaining_load_errors(settings.model_copy(update={"name": adapter})):
            tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=settings.trust_remote_code)
    elif modality.media.chat_template:
        tokenizer.chat_template = modality.media.chat_template
    inherited = len(tokenizer)
    _customise(tokenizer, settings)
    head.prepare_tokenizer(tokenizer, settings.template_args)
    if adapter and len(tokenizer) > inherited:
        fix = "remove `model.add_tokens` or `model.chat_template`, or start a new adapter"
        cause = "new tokens need trained embeddings, which this adapter has no place for"
        raise UserError("lora.start_from", cause, fix)
    # A tokenizer may already reach past the embeddings. Those rows are made with the new ones, so they count as new.
    first = min(known, config.get_text_config().vocab_size)
    new = list(range(first, len(tokenizer))) if len(tokenizer) > known else []
    added = new if len(tokenizer) > inherited else []
    skeleton = own.loaded if own else skeleton
    return Base(settings, config, tokenizer, skeleton, new, added, own, dequantized_from, modality=modality)


def stored_head(recipe: Recipe) -> Head:
    """The head of the model or adapter that a resolved recipe starts from."""
    with explaining_load_errors(recipe.model):
        config = AutoConfig.from_pretrained(recipe.model.name, **hub_options(recipe.model))
    return _saved_head(config, recipe.lora.start_from if recipe.lora else None)


def _saved_head(config: Any, adapter: str | None) -> Head:
    has_config = adapter and Path(adapter, ADAPTER_CONFIG).exists()
    return saved_head(config, adapter_config(Path(str(adapter))) if has_config else None)


def hub_options(settings: Model) -> dict[str, Any]:
    offline = {"local_files_only": True} if is_offline(settings.name, settings.revision) else {}
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code, **offline}


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks: the list of modules that holds the most weights."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=[]))


@contextmanager
def explaining_load_errors(settings: Model) -> Iterator[None]:
    """Turns the libraries' many ways of not finding a model into one clear message."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, UserError):
        raise
    except Exception as error:
        text = str(error)
        if "trust_remote_code" in text:
            cause = "it needs to run code of its own"
            fix = "if you trust that code, set `model.trust_remote_code: true`"
        elif "gated" in text:
            cause, fix = "it is gated", "accept its terms on huggingface.co, then run `hf auth login`"
        elif isinstance(error, ImportError):
            cause, fix = brief(error), "install the library that it names"
        elif Path(settings.name).is_absolute():
            cause, fix = brief(error), "a model folder holds config.json, the weights and the tokenizer"
        elif "No space left" in text:
            cause, fix = "the disk is full", "free some space, or set HF_HOME to a folder on another disk"
        elif is_offline(settings.name, settings.revision):
            cause = "the Hub cannot be reached, and this machine has no complete copy of the model"
            fix = "check the network, HF_HUB_OFFLINE and the name, or give the path of a model folder"
        elif "not a valid model identifier" in text:
            cause, fix = "the Hub has no such model", "check its spelling; a private model needs `hf auth login`"
        else:
            cause, fix = brief(error), "check the name and `model.revision`; a private model needs `hf auth login`"
        raise UserError("model.name", f"cannot load {settings.name}: {cause}", fix) from None


def _customise(tokenizer: Any, settings: Model) -> None:
    if settings.chat_template in BUILT_IN_TEMPLATES:
        file = resources.files("ft.engine.data") / "templates" / f"{settings.chat_template}.jinja"
        tokenizer.chat_template = file.read_text(encoding="utf-8")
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
    source = str(tokenizer.chat_template or "")
    for name in settings.template_args:
        if not re.search(rf"\b{re.escape(name)}\b", source):
            cause = "the chat template never reads this, so it would have no effect"
            raise UserError(f"model.template_args.{name}", cause, "remove it")
