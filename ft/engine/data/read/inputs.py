"""From a recipe's source to its files, and from each file to its reader."""

import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ft.engine.data.read.columnar import read_columnar, read_hub_data, stored_batches
from ft.engine.data.read.delimited import read_delimited
from ft.engine.data.read.documents import FORMATTED, kind_of_text, read_document, read_formatted, read_lines
from ft.engine.data.read.folders import is_picture, picture_names, read_pictures
from ft.engine.data.read.hub import load_hub_data
from ft.engine.data.read.json_values import parse_json
from ft.engine.data.read.jsons import read_json
from ft.engine.data.read.record import MAX_ROW_CHARS, BadRow, Note, Record, too_large
from ft.engine.data.read.split_files import files_of_split, place_of_split
from ft.engine.data.read.tables import Grid
from ft.engine.data.read.text import TextFile, open_bytes
from ft.engine.data.read.workbook import read_workbook
from ft.engine.store import given_rows
from ft.engine.store.atomic import is_out_of_room
from ft.errors import UserError
from ft.recipes.schema import Source
from ft.recipes.split import Split

_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "columnar"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "document"),
    ".pdf": "pdf",
    **dict.fromkeys((".docx", ".docm"), "word"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
}
DOCUMENTS = ("document", *FORMATTED)
_TXT = (".txt", ".text")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_MAGIC = {b"PK\x03\x04": "workbook", b"PAR1": "columnar", b"ARROW1": "columnar", b"%PDF-": "pdf"}
_SUPPORTED = "JSONL, JSON, CSV, TSV, xlsx, Parquet, Arrow, .txt, .md, PDF, .docx or HTML, plain or with gzip or zstd"
_MOST_STRAY_DOCUMENTS = 5
_TRAIN_ALL_TEXT = "set `data.documents: text_files`"
_MARKS_AN_OUTPUT = ("ft-export.json", "sweep.json")
_ABOUT_THE_DATA = ("state.json", "dataset_info.json", "dataset_dict.json", "readme.md")


@dataclass(frozen=True)
class FileSettings:
    """The keys of `data` that say how files are taken."""

    all_text_is_documents: bool = False
    code_page: str | None = None
    columns: frozenset[str] = frozenset()  # that the recipe names, by which a table in a .txt file is known


_USUAL = FileSettings()


@dataclass(frozen=True)
class Input:
    """One file, one Hub data set, or one folder of pictures, whose `dataset` is their names."""

    name: str
    kind: str
    source: Source
    dataset: Any = None
    settings: FileSettings = _USUAL

    @cached_property
    def folder(self) -> Path:
        """What the paths of pictures are relative to."""
        return (
            Path.cwd() if self.kind == "hub" else Path(self.name) if self.kind == "pictures" else Path(self.name).parent
        )

    def where(self, number: int) -> str:
        if self.kind == "pictures":
            return str(self.folder / self.dataset[number - 1])
        if self.kind in FORMATTED:
            return self.name
        return f"{self.name}, row {number}" if self.kind in ("workbook", "columnar", "hub") else f"{self.name}:{number}"

    def content_digest(self) -> str:
        if self.kind == "hub":
            return self.dataset._fingerprint
        if self.kind == "pictures":
            return hashlib.sha256(repr(self.dataset).encode()).hexdigest()
        with _reading(self.name), Path(self.name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def records(self, wanted: frozenset[str], note: Note) -> Iterator[Record]:
        """Reads the rows. `wanted` are the columns that the recipe names, which help to find a table's header."""
        with self.opened(wanted, note) as content:
            yield from content.records(note) if isinstance(content, Grid) else content

    @contextmanager
    def opened(self, wanted: frozenset[str], note: Note, *, by_line: bool = False) -> Iterator[Grid | Iterator[Record]]:
        """Its cells, or its records if it has none. `by_line` takes a .txt file for rows, and not for one document."""
        path = Path(self.name)
        with _reading(self.name):
            if self.kind == "hub":
                yield read_hub_data(self.dataset)
            elif self.kind == "pictures":
                yield read_pictures(self.dataset)
            elif self.kind == "columnar":
                with _seekable(path) as content:
                    yield read_columnar(path, content)
            elif self.kind == "workbook":
                with _seekable(path) as content:
                    yield read_workbook(path, content, self.source.sheet, wanted, note)
            elif self.kind in FORMATTED:
                with _seekable(path) as content:
                    yield read_formatted(self.kind, path, content, self.source.encoding, self.settings.code_page, note)
            else:
                yield self._text(wanted, note, by_line)

    def _text(self, wanted: frozenset[str], note: Note, by_line: bool) -> Grid | Iterator[Record]:
        file = TextFile.detect(Path(self.name), self.source.encoding, note, code_page=self.settings.code_page)
        is_txt = _suffix(file.path) in _TXT and not self.settings.all_text_is_documents
        kind = kind_of_text(file, wanted) if is_txt else self.kind
        if kind == "json":
            return read_json(file, wanted, note)
        if kind == "document":
            return read_lines(file, wanted, note) if is_txt and by_line else read_document(file)
        return read_delimited(file, "\t" if kind == "tsv" else ",", wanted, note)

    def arrow_batches(self) -> Iterator[Any]:
        """The rows of a Parquet or Arrow file with their own types."""
        with _reading(self.name), _seekable(Path(self.name)) as content:
            yield from stored_batches(content)


class GivenInput(Input):
    """The file that ft wrote for rows from memory."""

    @cached_property
    def folder(self) -> Path:
        with _reading(self.name):
            return Path(os.fsdecode(given_rows.folder_note(Path(self.name)).read_bytes()))

    def where(self, number: int) -> str:
        return f"{given_rows.argument_of(Path(self.name))}, row {number}"

    def _text(self, wanted: frozenset[str], note: Note, by_line: bool) -> Iterator[Record]:
        with Path(self.name).open(encoding="utf-8", newline="\n") as file:
            for number, line in enumerate(file, start=1):
                try:
                    yield Record(number, parse_json(line) if len(line) <= MAX_ROW_CHARS else too_large())
                except BadRow as problem:
                    yield Record(number, problem)


def find_inputs(source: Source, note: Note, settings: FileSettings = _USUAL) -> list[Input]:
    path = Path(source.path)
    if not path.is_absolute():
        inputs = [Input(source.path, "hub", source, load_hub_data(source))]
    else:
        with _reading(source.path):
            inputs = _local_inputs(path, source, note, settings)
    kinds = {each.kind for each in inputs}
    texts = {"json", "csv", "tsv", "document", "html"}
    serves = {key: {"hub"} for key in ("subset", "revision", "stream")}
    serves |= {"sheet": {"workbook"}, "encoding": texts}
    for key, served in serves.items():
        if getattr(source, key) and not kinds & served:
            raise UserError(source.path, f"`{key}` has no meaning for this kind of source", "remove it")
    return inputs


def find_documents(source: Source, note: Note) -> list[Input]:
    """The documents of a file, folder or pattern. Files of any other kind are left out."""
    path = Path(source.path)
    with _reading(source.path):
        found = [path] if path.is_file() else _files_in(path, source)
        files = [file for file in found if _KINDS.get(_suffix(file)) in DOCUMENTS]
        if not files:
            raise UserError(source.path, "there is no document here", "use .txt, .md, PDF, .docx or HTML files")
        if others := [file for file in sorted(set(found) - set(files)) if not is_picture(file)]:
            note(f"{path}: {len(others)} of its files are not documents and were left out: {_listed(others)}")
        return [Input(str(file), _kind(file), source) for file in files]


def _local_inputs(path: Path, source: Source, note: Note, settings: FileSettings) -> list[Input]:
    path, split = place_of_split(path, source)
    if given_rows.is_given(path):
        return [GivenInput(str(path), "json", source)]
    if path.is_file():
        return [Input(str(path), _kind(path), source, settings=settings)]
    if path.exists() and not path.is_dir():
        raise UserError(str(path), "this is a pipe or device, and streamed data is not supported", "save it to a file")
    found = _files_in(path, source)
    data = _readable(found, source, settings)
    has_rows = any(file.name.lower() not in _ABOUT_THE_DATA for file in data)
    if path.is_dir() and any(map(is_picture, found)) and not has_rows:
        if split not in (None, Split.name):
            raise UserError(str(path), f"there is no folder `{split}` here", "set `split` to a folder's name")
        return [Input(str(path), "pictures", source, picture_names(path, found, note))]
    if split and has_rows:
        found = [file for file in data if file.name.lower() not in _ABOUT_THE_DATA]
        found = files_of_split(path, found, split)
        data = found
    files = _data_files(path, found, data, note)
    return [Input(str(file), _kind(file), source, settings=settings) for file in files]


def _files_in(path: Path, source: Source) -> list[Path]:
    """Of a folder or a pattern."""
    if source.files:
        found = [file for name in source.files for file in _named_files(path, name)]
    else:
        found = _matching(Path(glob.escape(str(path)), "**", "*") if path.is_dir() else path)
    found = [file for file in found if file.is_file() and not file.name.startswith("~$")]  # Office's lock files
    return _without_outputs(path, found) if path.is_dir() else found


def _readable(found: list[Path], source: Source, settings: FileSettings) -> list[Path]:
    """Beside files of rows a document only describes the data. So does a PDF or a web page among more pictures."""
    kinds = {file: _KINDS[_suffix(file)] for file in found if _suffix(file) in _KINDS}
    plain = [file for file, kind in kinds.items() if kind not in FORMATTED]
    if settings.all_text_is_documents:
        return plain
    rows = [file for file in plain if kinds[file] != "document" or _holds_rows(file, source, settings)]
    if any(file.name.lower() not in _ABOUT_THE_DATA for file in rows):
        if source.files:
            return plain
        _refuse_mixture(source.path, rows, sorted(set(plain) - set(rows)))
        return rows
    is_only_described = all(file.name.lower() in _ABOUT_THE_DATA for file in plain)
    return plain if is_only_described and sum(map(is_picture, found)) > len(kinds) else list(kinds)


def _refuse_mixture(path: str, rows: list[Path], documents: list[Path]) -> None:
    """So many documents may well be the data, and the files of rows their index."""
    if len(documents) > max(len(rows), _MOST_STRAY_DOCUMENTS):
        cause = f"there are both files of rows ({_listed(rows)}) and {len(documents):,} documents here"
        fix = f"name one kind with a pattern, such as `*{documents[0].suffix}`; to train both, {_TRAIN_ALL_TEXT}"
        raise UserError(path, cause, fix)


def _holds_rows(file: Path, source: Source, settings: FileSettings) -> bool:
    if _suffix(file) not in _TXT:
        return False
    with suppress(UserError):  # if the file is read, it is refused then
        text = TextFile.detect(file, source.encoding, lambda note: None, code_page=settings.code_page or "cp1252")
        return kind_of_text(text, settings.columns) != "document"
    return False


def _without_outputs(folder: Path, files: list[Path]) -> list[Path]:
    """Leaves out the runs, sweeps and exports that ft has written inside a folder of data."""
    present = set(files)
    outputs = {file.parent for file in files if file.name in _MARKS_AN_OUTPUT}
    outputs |= {file.parent for file in files if file.name == "run.json" and file.with_name("recipe.yaml") in present}
    outputs.discard(folder)
    return [file for file in files if outputs.isdisjoint(file.parents)] if outputs else files


def _matching(pattern: Path) -> list[Path]:
    return sorted(Path(name) for name in glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (it skips hidden files)


def _named_files(folder: Path, name: str) -> list[Path]:
    if not (found := _matching(Path(glob.escape(str(folder)), name))):
        raise UserError(str(folder), f"`files` has `{name}`, which matches nothing here", "check the name")
    return found


def _data_files(path: Path, found: list[Path], files: list[Path], note: Note) -> list[Path]:
    """`files` are the readable ones among those that were `found`."""
    if path.is_dir() and any(_KINDS[_suffix(file)] not in DOCUMENTS for file in files):
        files = [file for file in files if file.name.lower() not in _ABOUT_THE_DATA]
    if not files:
        raise UserError(str(path), "there is no data file here", f"use {_SUPPORTED}")
    if (path / "dataset_dict.json").exists():
        raise UserError(str(path), "this folder holds several splits", f"name one of them, such as {files[0].parent}")
    may_name_pictures = any(_KINDS[_suffix(file)] not in DOCUMENTS for file in files)
    if left_out := sorted(file for file in set(found) - set(files) if not (may_name_pictures and is_picture(file))):
        note(f"{path}: {len(left_out)} of its files are not data and were left out: {_listed(left_out)}")
    return files


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:3]) + (", ..." if len(files) > 3 else "")


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _kind(path: Path) -> str:
    with open_bytes(path) as stream:
        head = stream.read(64)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        fix = "save it as plain .xlsx, CSV or .docx"
        raise UserError(str(path), "this is an old or password-protected Office file", fix)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(str(path), "this is a Git LFS pointer, not the data", "run `git lfs pull`")
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return "word" if kind == "workbook" and _KINDS.get(_suffix(path)) == "word" else kind  # both are zip files
    if _suffix(path) not in _KINDS:
        raise UserError(str(path), "the file's name does not say what format it is in", f"use {_SUPPORTED}")
    return _KINDS[_suffix(path)]


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_out_of_room(error):  # for a copy, so not the file's fault
            raise
        cause = f"cannot read it: {error.strerror or error}"
        raise UserError(name, cause, "check the path and its permissions") from None
