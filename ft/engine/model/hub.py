"""Whether a model's files can be fetched from the Hub, and a clear message where they cannot be loaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache

from ft.errors import RunError, UserError, brief
from ft.recipes.schema import Model

_WAIT_WITH_A_COPY, _WAIT_WITHOUT = 3.0, 20.0


@cache
def is_offline(name: str, revision: str | None) -> bool:
    """Whether a Hub model's server cannot be reached. The Hub's client would retry each file for a minute."""
    if Path(name).is_absolute():
        return False
    if constants.HF_HUB_OFFLINE:
        return True
    seconds, answered = _WAIT_WITH_A_COPY if cached_commit(name, revision) else _WAIT_WITHOUT, []

    def ask() -> None:
        with suppress(Exception):
            url = hf_hub_url(name, "config.json", revision=revision)
            answered.append(get_session().head(url, timeout=seconds, follow_redirects=False).status_code < 500)

    asking = threading.Thread(target=ask, daemon=True)  # no timeout covers looking a name up
    asking.start()
    asking.join(seconds)
    return not any(answered)


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that the revision stood for when it was last fetched. None if it never was, or for a folder."""
    with suppress(ValueError):
        if isinstance(file := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(file).parent.name
    return None


def hub_options(settings: Model) -> dict[str, Any]:
    offline = {"local_files_only": True} if is_offline(settings.name, settings.revision) else {}
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code, **offline}


@contextmanager
def explaining_load_errors(settings: Model) -> Iterator[None]:
    """Turns the libraries' many ways of not finding a model into one clear message."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, RunError, UserError):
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
