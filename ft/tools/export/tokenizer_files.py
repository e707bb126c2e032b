"""The base's tokenizer files that transformers no longer writes, and that other programs still read."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from ft.engine.model.source import SourceModel

_VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "qwen.tiktoken"),
    *("tokenizer.model.v1", "tokenizer.model.v3", "tokenizer.model.v7", "vocab.json", "merges.txt", "vocab.txt"),
)
_TEKKEN = "tekken.json"  # whoever reads it reads no other file, so it must have every token


def write_tokenizer_files(source: SourceModel, tokenizer: Any, folder: Path) -> None:
    """Vocabularies are copied. Lists of tokens are written anew, because a run may have changed them."""
    names = {
        *_VOCABULARIES,
        *tokenizer.vocab_files_names.values(),
    }
    if source.json(_TEKKEN).get("config", {}).get("default_vocab_size", math.inf) >= len(tokenizer):
        names.add(_TEKKEN)
    missing = [file for name in sorted(names) if not (folder / name).exists() and (file := source.file(name))]
    for file in missing:
        shutil.copyfile(file, folder / file.name)
    if source.file("special_tokens_map.json"):
        _write(folder / "special_tokens_map.json", tokenizer.special_tokens_map)
    if source.file("added_tokens.json"):
        _write(folder / "added_tokens.json", tokenizer.get_added_vocab())
    if missing:  # they lack the added tokens, which llama.cpp's converter then looks for here
        config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
        added = {token: each.__getstate__() for token, each in tokenizer.added_tokens_decoder.items()}
        _write(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})


def _write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
