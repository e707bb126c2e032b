"""Loads a model's tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


def load_tokenizer(name: str | Path, **options: Any) -> Any:
    """Never `mistral-common`'s, which transformers prefers where it is installed, and which has no chat template."""
    return AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
