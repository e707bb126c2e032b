"""Data sources as `load_dataset` takes them, which is how Axolotl and TRL name theirs."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ft.engine.data.read.inputs import find_inputs
from ft.errors import UserError
from ft.recipes import schema
from ft.recipes.split import Split
from ft.tools.convert.conversion import Conversion

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_SHARED_KEYS = ("columns", "train_on", "chat", "system", "max_rows")
Source = dict[str, Any]


def entries(conversion: Conversion, name: str) -> list[str]:
    """The keys of a list's blocks."""
    listed = conversion.draft.get(name) or []
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise conversion.error(name, "this is not a list of blocks", "begin each entry with `- path:`")
    return [f"{name}.{index}" for index in range(len(listed))]


def listed_sources(conversion: Conversion, entry: str, usual_split: str = "train") -> list[Source]:
    """One for each part of a split such as `train+test`."""
    if not (path := conversion.get(f"{entry}.path", str)):
        raise conversion.error(entry, "this entry has no `path`", "add one")
    files = conversion.get(f"{entry}.data_files", list[str] | str | dict[str, list[str] | str])
    sources = []
    for split in splits(conversion, f"{entry}.split", usual_split):
        own = files.get(split.name, []) if isinstance(files, dict) else files or []
        if files and not own:
            raise conversion.error(f"{entry}.data_files", f"these have no split `{split.name}`", "add it")
        names = [own] if isinstance(own, str) else own
        if names and (path in _BUILDERS or conversion.find(path)):
            sources.append(_local_files(conversion, path, names) | _sliced(split))
            continue
        source = one_source(conversion, path, f"{entry}.name", split)
        if is_on_the_hub(conversion, source):
            hub_keys = {"files": names, "revision": conversion.get(f"{entry}.revision", str)}
            source |= {key: value for key, value in hub_keys.items() if value}
        sources.append(source)
    return sources


def splits(conversion: Conversion, key: str, usual: str) -> list[Split]:
    parts = [Split.parse(part) for part in conversion.get(key, str, usual).split("+")]
    if None in parts:
        conversion.lacks(key, "write the source's `split` like `train[:90%]`")
    return [part or Split(usual) for part in parts]


def one_source(conversion: Conversion, path: str, subset_key: str, split: Split) -> Source:
    source: Source = {"path": conversion.path(path)}
    if is_on_the_hub(conversion, source):
        source |= {"subset": name} if (name := conversion.get(subset_key, str)) else {}
        return source | ({} if split == Split() else {"split": str(split)})
    found = conversion.find(path)
    is_folder = found.is_dir() if found else not Path(path).suffix
    return source | ({"split": str(split)} if is_folder else _sliced(split))


def is_on_the_hub(conversion: Conversion, source: Source) -> bool:
    return conversion.is_hub_name(source["path"]) and not _local_path(conversion, source).exists()


def streamed(conversion: Conversion, source: Source) -> Source:
    """The source as a stream, where it can be one. Any other is read whole, which gives the same rows."""
    split = Split.parse(source.get("split"))
    can_stream = is_on_the_hub(conversion, source) and split and not split.needs_count and "sample" not in source
    return source | ({"stream": True} if can_stream else {})


def first_row(conversion: Conversion, source: Source) -> dict[str, Any] | None:
    """None if the data is not at hand."""
    if (path := _local_path(conversion, source)).exists():
        with suppress(UserError):
            own = schema.Source(path=str(path), split=source.get("split"), files=source.get("files"))
            records = find_inputs(own, lambda note: None)[0].records(frozenset(), lambda note: None)
            return next((record.fields for record in records if isinstance(record.fields, dict)), None)
    return None


def check_ignored_columns(conversion: Conversion, source: Source, roles: tuple[str, ...]) -> None:
    """ft would find these roles' columns by itself, where the other tool does not read them."""
    row = first_row(conversion, source) or {}
    for role in (role for role in roles if role in row and role not in source["columns"]):
        cause = f"{conversion.tool} ignores the column `{role}` of {source['path']}"
        conversion.leave_open(cause, "ft reads it, unless you remove it")


def put_sources(
    conversion: Conversion, train: list[Source], held_out: list[Source], also: tuple[str, ...] = ()
) -> None:
    """What all sources have in common moves up into `data`, where it outlasts an override of the file."""
    if not train:
        conversion.to_fill_in.append("The file names no data. Put yours in place of `data.train`.")
        train = [{"path": "FILL_IN.jsonl"}]
    if (conversion.flag("streaming") or conversion.flag("dataset_streaming")) and conversion.first(
        "train.max_steps", int, 0
    ) > 0:
        train = [streamed(conversion, source) for source in train]
    every = train + held_out
    for name in (name for each in every for name in each.get("files", [each["path"]]) if name.endswith(".txt")):
        cause = f"{conversion.tool} takes each line of {name} for a row"
        conversion.leave_open(cause, "ft takes a text file for one document, so save the lines as JSONL")
    shared = {key: train[0][key] for key in _SHARED_KEYS if key in train[0]}
    shared = {key: value for key, value in shared.items() if all(each.get(key) == value for each in every)}
    for ours, sources in (("data.train", train), ("data.eval", held_out)):
        own = [{key: value for key, value in source.items() if key not in shared} for source in sources]
        short = [source["path"] if len(source) == 1 else source for source in own]
        conversion.put(ours, short[0] if len(short) == 1 else short or None, also=also * (ours == "data.train"))
    for key, value in shared.items():
        conversion.put(f"data.{key}", value, "as the data set's entry says")


def _local_path(conversion: Conversion, source: Source) -> Path:
    return (conversion.out.absolute().parent / os.path.expanduser(source["path"])).resolve()  # noqa: PTH111


def _local_files(conversion: Conversion, path: str, names: list[str]) -> Source:
    """Several files are one source, because a slice runs across them."""
    inside = [name if path in _BUILDERS or conversion.find(name) else f"{path}/{name}" for name in names]
    if len(inside) == 1:
        return {"path": conversion.path(inside[0])}
    files = [conversion.find(name) or Path(name).expanduser().absolute() for name in inside]
    folder = Path(re.split(r"[^/\\]*[*?]", os.path.commonpath([file.parent for file in files]))[0])
    return {"path": conversion.path(str(folder)), "files": [file.relative_to(folder).as_posix() for file in files]}


def _sliced(split: Split) -> Source:
    """For files that are all of their split."""
    return {"split": str(replace(split, name=Split.name))} if split.bounds else {}
