"""A reward model's head: transformers' class for sequence classification, with one output."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, GenerationConfig

from ft.engine.core.batch import Batch
from ft.engine.core.plan import Route
from ft.engine.data.read.record import BadRow
from ft.engine.data.template import ChatTemplate
from ft.engine.model.heads.head import Head, SavedSettings
from ft.errors import UserError
from ft.kernels.dispatch import no_autocast
from ft.recipes.schema import Model as ModelSettings

_USAGE = """from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained("FOLDER_OR_REPO")
tokenizer = AutoTokenizer.from_pretrained("FOLDER_OR_REPO")
{tokens}
print(model(**inputs).logits.item())"""
_CHAT_TOKENS = """chat = [{"role": "user", "content": "Your question"}, {"role": "assistant", "content": "An answer"}]
inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")"""
_TEXT_TOKENS = 'inputs = tokenizer({!r} + tokenizer.eos_token, return_tensors="pt")'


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
        return AutoModelForSequenceClassification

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

    def usage(self, is_chat: bool, text: str) -> str:
        return _USAGE.format(tokens=_CHAT_TOKENS if is_chat else _TEXT_TOKENS.format(text))

    def _scores(self, network: Any, states: Tensor) -> Tensor:
        """In float32, because in 16 bits close answers would get equal scores."""
        with no_autocast(states):
            return network.score(states.to(next(network.score.parameters()).dtype))
