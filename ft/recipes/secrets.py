"""Keeps the keys that a recipe hands to rewards and servers out of the recipe that a run stores.

This can only guess. So what is made for sharing does not rely on it: see `shareable.py`.
"""

import re
from typing import Any

from ft.errors import HIDDEN, hide_secrets
from ft.recipes.draft import Draft
from ft.recipes.shape import Key, dotted

_SECRET_NAME = re.compile(
    r"api.?key(?!_env$)|secret|passw|passphrase|authorization|credential|cookie|^headers?$"
    r"|(^|[^a-z])(token|pass|pwd?|auth|bearer|dsn|(access|private|license|client).?key)$"
)
_KEY_NAME = re.compile(r"(^|[^a-z])key$")  # also that of a column, as in `key: answer`
_PLAIN_WORD = re.compile(r"[a-z_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_BLOCKS = ("grpo", "trl")  # the others hold text that is trained on, which must stay as it is


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    return {name: hidden(block) if name in _BLOCKS else block for name, block in values.items()}


def hidden_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: hidden(x, key) if key.startswith(_BLOCKS) else x for key, x in overrides.items()}


def refuse_withheld(draft: Draft) -> None:
    for block in _BLOCKS:
        for key in withheld(draft.get(block), (block,)):
            fix = f"give it again, as the override `{dotted(key)}=...`"
            draft.refuse(key, "this looked like a secret, so ft did not store it", fix)


def hidden(value: Any, name: str = "") -> Any:
    """The value, with `HIDDEN` for each text that is named like a secret or holds one."""
    words = _CAMEL_HUMP.sub("_", name).lower()
    is_secret = bool(_SECRET_NAME.search(words))
    if isinstance(value, dict):
        return {key: hidden(each, name if is_secret else str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(each, name) for each in value]
    if not isinstance(value, str):
        return value
    is_key = _KEY_NAME.search(words) and not _PLAIN_WORD.fullmatch(value)
    return HIDDEN if is_secret or is_key else hide_secrets(value)


def withheld(value: Any, key: Key) -> list[Key]:
    if isinstance(value, dict | list):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return [found for name, each in entries for found in withheld(each, (*key, name))]
    return [key] if isinstance(value, str) and HIDDEN in value else []
