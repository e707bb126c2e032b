"""A reward model's head: transformers' class for sequence classification, with one output."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    GenerationConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from ft.engine.core.batch import Batch
from ft.engine.core.plan import Route
from ft.engine.data.read.record import BadRow
from ft.engine.data.template import ChatTemplate
from ft.engine.model.heads.head import Head, SavedSettings
from ft.errors import UserError
from ft.kernels.dispatch import no_autocast
from ft.recipes.schema import Model as ModelSettings

_LOADING = """from transformers import AutoModelForSequenceClassification

model = AutoModelForSequenceClassification.from_pretrained("FOLDER_OR_REPO")"""
_COMPOSING = """from transformers import {parent}
from transformers.modeling_layers import GenericForSequenceClassification


class Scorer(GenericForSequenceClassification, {parent}):
    __module__ = {parent}.__module__  # so that transformers renames the weights as for its own classes


{renaming}model = Scorer.from_pretrained("FOLDER_OR_REPO")"""
_RENAMING = """from transformers import conversion_mapping

renamings = conversion_mapping.get_checkpoint_conversion_mapping("{}")
conversion_mapping.register_checkpoint_conversion_mapping("Scorer", renamings, overwrite=True)
"""
_USAGE = """from transformers import {reader}
{loading}
reader = {reader}.from_pretrained("FOLDER_OR_REPO")
{tokens}
print(model(**inputs).logits.item())"""
_CHAT_TOKENS = """chat = {!r}
inputs = reader.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")"""
_TEXT_TOKENS = 'inputs = reader({!r} + reader.eos_token, return_tensors="pt")'


class ScoreHead(Head):
    """A supervised token's value is the score of its row up to and with it. Rows mark their last token."""

    name = "score"
    description = "a reward model, which gives scores and writes no text"
    peft_task = "SEQ_CLS"  # PEFT then trains and saves the head whole
    hub_task = "text-classification"
    load_options: ClassVar[dict[str, Any]] = {"num_labels": 1}
    new_weights = ("score.weight",)
    unused_weights = ("lm_head.weight", "lm_head.bias")

    def is_saved_with(self, config: Any) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())

    def is_on(self, network: Any) -> bool:
        return network.get_output_embeddings() is None

    def layer(self, network: Any) -> Any:
        return network.score

    def auto_class(self, config: Any, *, with_towers: bool = False) -> Any:
        config_class: type = type(config)
        return _composed_class(config_class) if _lacks_a_class(config) else AutoModelForSequenceClassification

    def skeleton(self, config: Any, settings: ModelSettings) -> Any:
        if self.is_saved_with(config) and config.num_labels != 1:
            cause = f"{settings.name} sorts text into {config.num_labels} classes, and a reward model gives one score"
            raise UserError("model.name", cause, "choose a language model, or a reward model")
        config.num_labels = 1
        with suppress(ValueError), torch.device("meta"):
            skeleton = self.auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
            if type(getattr(skeleton, "score", None)) is nn.Linear:
                config.architectures = [type(skeleton).__name__]
                return skeleton
        cause = f"transformers has no class that scores text with a `{config.model_type}` model's last token"
        raise UserError("model.name", cause, "choose a model of another family")

    def with_sources(self, batch: Batch) -> Batch:
        marked = [places[example.supervised] for places, example in zip(batch.places, batch.examples, strict=True)]
        return replace(batch, sources=torch.tensor(np.concatenate(marked), dtype=torch.long))

    def values(self, network: Any, route: Route, features: Tensor, batch: Batch, temperature: float) -> Tensor:
        return self._scores(network, features)[:, 0]

    def plain_outputs(self, network: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The class's own forward pass would give only each row's last score."""
        return self._scores(network, network.base_model(**inputs, use_cache=False).last_hidden_state)

    def plain_values(self, outputs: Tensor, ids: Tensor, is_supervised: Tensor) -> Tensor:
        return outputs[is_supervised][:, 0]

    def prepare_tokenizer(self, tokenizer: Any, template_args: dict[str, Any]) -> None:
        """Picks a pad token that no row ends in, because the class reads the last token that is not one."""
        last = {tokenizer.eos_token_id}
        with suppress(UserError, BadRow):  # reading the data reports a template that fails
            if tokenizer.chat_template:
                chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
                text = ChatTemplate(tokenizer, template_args).render(chat, None)
                last.add(tokenizer(text, add_special_tokens=False)["input_ids"][-1])
        special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *special]
        if (safe := next((each for each in candidates if each is not None and each not in last), None)) is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(safe)
        elif tokenizer.pad_token_id in last:
            tokenizer.pad_token = None

    def prepare(self, network: Any, config: Any, missing: Collection[str]) -> None:
        """A new head is zero, so that the first steps need not undo random scores."""
        network.generation_config = GenerationConfig()  # it writes no text, but is saved like any other model
        network.config.architectures = config.architectures
        network.score.float()
        if "score.weight" in missing:
            nn.init.zeros_(network.score.weight)

    def saved_settings(self, config: Any, tokenizer: Any) -> SavedSettings:
        """The pad token is set only on saving, because its embedding would not be trained."""
        top = {"architectures": config.architectures, "id2label": {0: "score"}, "label2id": {"score": 0}}
        return SavedSettings(top, {"pad_token_id": tokenizer.pad_token_id})

    def usage(self, config: Any, prompt: str | list[dict[str, Any]]) -> str:
        loading = _composing_code(type(config)) if _lacks_a_class(config) else _LOADING
        if isinstance(prompt, str):
            return _USAGE.format(reader="AutoTokenizer", loading=loading, tokens=_TEXT_TOKENS.format(prompt))
        has_parts = isinstance(prompt[-1]["content"], list)
        answer = {"role": "assistant", "content": [{"type": "text", "text": "An answer"}] if has_parts else "An answer"}
        reader = "AutoProcessor" if has_parts else "AutoTokenizer"
        return _USAGE.format(reader=reader, loading=loading, tokens=_CHAT_TOKENS.format([*prompt, answer]))

    def _scores(self, network: Any, states: Tensor) -> Tensor:
        """In float32, because in 16 bits close answers would get equal scores."""
        with no_autocast(states):
            return network.score(states.to(next(network.score.parameters()).dtype))


def _lacks_a_class(config: Any) -> bool:
    """Most multimodal families have no class for sequence classification."""
    kind = type(config)
    is_multimodal = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return is_multimodal and kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def _generating(config_class: type) -> Any:
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]


def _parent(config_class: type) -> Any:
    return next(each for each in _generating(config_class).__mro__ if each.__name__.endswith("PreTrainedModel"))


def _composing_code(config_class: type) -> str:
    """`_composed_class` for the model card."""
    name = _generating(config_class).__name__
    renaming = _RENAMING.format(name) if get_checkpoint_conversion_mapping(name) else ""
    return _COMPOSING.format(parent=_parent(config_class).__name__, renaming=renaming)


@cache
def _composed_class(config_class: type) -> Any:
    """The class as transformers writes it for other families, with the `from_config` of an Auto class."""
    parent = _parent(config_class)

    def from_config(cls: Any, config: Any, trust_remote_code: bool = False) -> Any:
        return cls._from_config(config)

    name = parent.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    if renamings := get_checkpoint_conversion_mapping(_generating(config_class).__name__):
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    members = {"__module__": parent.__module__, "config_class": config_class, "from_config": classmethod(from_config)}
    return type(name, (GenericForSequenceClassification, parent), members)
