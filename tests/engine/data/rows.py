"""Takes files through the data pipeline with no model, and shows the result as text."""

from itertools import groupby
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.core.events import Notice
from ft.engine.data.corpus import CorpusLoader
from ft.engine.data.split import NO_HISTORY
from ft.recipes.load import load_recipe
from ft.tools.tiny import tiny_tokenizer
from tests.support import TOKENIZER, write_jsonl


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


CHATML = tokenizer_with((Path(__file__).parents[3] / "ft/engine/data/templates/chatml.jinja").read_text())
NO_TEMPLATE = tokenizer_with(None)


class Loaded:
    """`source` is a path, or rows to write as JSONL. `texts` has each sequence, with «supervised» runs marked."""

    def __init__(
        self, source, tokenizer=TOKENIZER, method="sft", template_args=None, stop_tokens=(), history=NO_HISTORY, **data
    ):
        if isinstance(source, list) and "path" not in source[0]:
            source = write_jsonl("rows.jsonl", source)
        model = {"name": "a/b", "template_args": template_args or {}}
        self.recipe = recipe = load_recipe({"model": model, "method": method, "data": {"train": source, **data}})
        self.events, self.tokenizer = [], tokenizer
        self.corpus = CorpusLoader(
            recipe,
            tokenizer,
            len(tokenizer),
            data.get("max_length", 10**7),
            self.events.append,
            stop_tokens=stop_tokens,
            history=history,
        ).load()
        self.rows = self.corpus.train
        self.report = self.rows.parts[0].report
        self.examples = [example for sides in self.rows for side in sides for example in side]
        self.notes = "\n".join(event.text for event in self.events if isinstance(event, Notice))

    @property
    def texts(self):
        return [marked(self.tokenizer, example) for example in self.examples]


def marked(tokenizer, example):
    runs = groupby(zip(example.tokens.tolist(), example.supervised, strict=True), key=lambda pair: pair[1])
    texts = [(tokenizer.decode([token for token, _ in run]), supervised) for supervised, run in runs]
    return "".join(f"«{text}»" if supervised else text for text, supervised in texts)


def refusal(*arguments, **options):
    with pytest.raises(UserError) as caught:
        Loaded(*arguments, **options)
    return str(caught.value)


def turns(*lines):
    """Messages from lines such as "U: Hello"."""
    roles = {"S": "system", "U": "user", "A": "assistant", "T": "tool"}
    return [{"role": roles[line[0]], "content": line[3:]} if isinstance(line, str) else line for line in lines]


def chatml(*lines):
    """The expected text. `A:` is a supervised turn, and `a:` one that is only context."""
    roles = {"S": "system", "U": "user", "A": "assistant", "a": "assistant", "T": "tool"}
    bodies = (f"«{line[3:]}<|im_end|>»" if line[0] == "A" else f"{line[3:]}<|im_end|>" for line in lines)
    return "".join(f"<|im_start|>{roles[line[0]]}\n{body}\n" for line, body in zip(lines, bodies, strict=True))
