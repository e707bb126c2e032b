"""Makes a recipe's paths absolute, and tells paths from Hub names."""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from ft.errors import nearest, suggest
from ft.recipes.draft import Draft
from ft.recipes.methods import BUILT_IN_REWARDS
from ft.recipes.shape import Key

BUILT_IN_TEMPLATES = ("chatml",)
ROWS_FOLDER = "rows"  # in a run's folder, for rows that were given in Python
GIVEN_ROWS = ".rows.jsonl"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DATA_SUFFIX = re.compile(r"\.(\w{1,3}|jsonl?|ndjson|xlsx|parquet|arrow|feather|markdown|zstd)$(?<!\d)", re.IGNORECASE)


def resolve_paths(draft: Draft, default_output: Path) -> None:
    """Rewrite each path in the draft as an absolute one, and refuse those that name nothing."""
    _resolve_model(draft, ("model", "name"), "model folder")
    _resolve_model(draft, ("distill", "teacher"), "model or run folder")
    if draft.get("model", "chat_template") not in BUILT_IN_TEMPLATES:
        _resolve(draft, ("model", "chat_template"), "template file", f"or a built-in: {', '.join(BUILT_IN_TEMPLATES)}")
    if draft.get("data", "schema") not in ("auto", "off"):
        _resolve(draft, ("data", "schema"), "JSON Schema file", "or `auto`, or `off`")
    _resolve(draft, ("lora", "start_from"), "adapter or run folder")
    for part in ("train", "eval"):
        for key in _entries(draft, ("data", part)):
            _resolve_source(draft, (*key, "path") if isinstance(draft.get(*key), dict) else key)
    for key in _entries(draft, ("grpo", "rewards")):
        _resolve_reward(draft, (*key, "name") if isinstance(draft.get(*key), dict) else key)
        if draft.get(*key, "name") == "model":
            _resolve_model(draft, (*key, "args", "run"), "model or run folder")
    for key in _entries(draft, ("grpo", "tools")):
        _resolve_code(draft, key, "is not `file.py:function`", "name it like `tools.py:search`")
    _resolve_code(draft, ("grpo", "environment"), "is not `file.py:Class`", "name it like `game.py:Game`")
    if draft.get("output") is None:
        draft.values["output"] = str(default_output)
    elif isinstance(draft.get("output"), str) and draft.get("output"):
        draft.values["output"] = str(_absolute(draft, ("output",)))


def follow_moved_run(draft: Draft, file: Path) -> None:
    """A run folder's own recipe.yaml names the place where it was written. It means the folder that it is in now."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        written_to = json.loads(file.with_name("run.json").read_text(encoding="utf-8"))["output"]
        if file.name == "recipe.yaml" and draft.get("output") == written_to:
            draft.values["output"] = "."
        follow_moved_rows(draft, file.absolute().parent)


def follow_moved_rows(draft: Draft, run: Path) -> None:
    """Rows that a run keeps in its own folder have moved with it."""
    for key in (*_entries(draft, ("data", "train")), *_entries(draft, ("data", "eval"))):
        key = (*key, "path") if isinstance(draft.get(*key), dict) else key
        own = run / ROWS_FOLDER / Path(str(draft.get(*key))).name
        if own.name.endswith(GIVEN_ROWS) and own.is_file():
            draft.get(*key[:-1])[key[-1]] = str(own)


def _entries(draft: Draft, key: Key) -> list[Key]:
    """The keys of a list's entries. A single value stands for a list of one."""
    return [(*key, index) for index in range(len(value))] if isinstance(value := draft.get(*key), list) else [key]


def _resolve_model(draft: Draft, key: Key, what: str) -> None:
    name = draft.get(*key)
    if isinstance(name, str) and (_exists(_absolute(draft, key)) or not HUB_NAME.fullmatch(name)):
        _resolve(draft, key, what)


def _resolve_source(draft: Draft, key: Key) -> None:
    written = draft.get(*key)
    if not isinstance(written, str) or not written:
        return
    path = _absolute(draft, key)
    if not _exists(path):
        if "://" in written:
            draft.refuse(key, "streamed and remote files are not supported", "download the file, and give its path")
            return
        if re.search(r"[*?\[]", written):
            pattern = Path(glob.escape(str(draft.origin(key).folder)), os.path.expanduser(written))  # noqa: PTH111
            if not glob.glob(str(pattern), recursive=True):  # noqa: PTH207
                draft.refuse(key, f"no file matches {path}", "check the pattern")
            draft.get(*key[:-1])[key[-1]] = str(pattern)
            return
        is_hub_name = HUB_NAME.fullmatch(written) and "/" in written and not _DATA_SUFFIX.search(written)
        if is_hub_name and not _exists(path.parent):
            return
    _resolve(draft, key, "file or folder")


def _resolve_reward(draft: Draft, key: Key) -> None:
    if isinstance(written := draft.get(*key), str) and written not in BUILT_IN_REWARDS:
        fix = f"{suggest(written, BUILT_IN_REWARDS)} Your own is named like `rewards.py:function`."
        _resolve_code(draft, key, "is neither a built-in reward nor `file.py:function`", fix)


def _resolve_code(draft: Draft, key: Key, complaint: str, fix: str) -> None:
    if not isinstance(written := draft.get(*key), str):
        return
    file, _, function = written.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        draft.refuse(key, f"`{written}` {complaint}", fix)
        return
    holder = draft.get(*key[:-1])
    holder[key[-1]] = file
    _resolve(draft, key, "file")
    holder[key[-1]] += f":{function}"


def _resolve(draft: Draft, key: Key, what: str, hint: str = "") -> None:
    written = draft.get(*key)
    if not isinstance(written, str) or not written:
        return
    path = _absolute(draft, key)
    draft.get(*key[:-1])[key[-1]] = str(path)
    if not _exists(path):
        draft.refuse(key, f"there is no {what} at {path}", ", ".join(filter(None, [_fix(draft, key, path), hint])))


def _fix(draft: Draft, key: Key, path: Path) -> str:
    try:
        match = nearest(path.name, [entry.name for entry in path.parent.iterdir()])
    except (OSError, ValueError):
        match = None
    return f"did you mean `{match}`?" if match else f"give a path, absolute or relative to {draft.origin(key).folder}"


def _absolute(draft: Draft, key: Key) -> Path:
    return Path(os.path.normpath(draft.origin(key).folder / os.path.expanduser(draft.get(*key))))  # noqa: PTH111


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)
