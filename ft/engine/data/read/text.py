"""Opens a file as text: decompressed, and in the encoding that it was saved in."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from ft.engine.data.read.record import (
    MAX_DOCUMENT_CHARS,
    MAX_EXPANSION,
    MAX_ROW_CHARS,
    BadRow,
    Note,
    check_document_size,
    expands_too_far,
    too_large,
)
from ft.errors import UserError, brief, quoted

_CHUNK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "cp1252"
# What else spreadsheets save CSV in. A file that looks like one of these is refused, because a wrong guess garbles it.
_OTHERS = ("mac-roman", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874")
_OTHERS_OF_ASIA = ("cp932", "cp949", "gb18030", "big5hkscs")
_DECLARED_BY_HABIT = (*_UNICODE, "ascii", "iso8859-1")
_SAMPLED_PLACES = 500
_NEAR_TIE = 0.85  # of the best confidence
_BEYOND_ASCII = re.compile(rb"(?:[^\r\n\x80-\xff]{0,24}+[\x80-\xff]++)++[^\r\n\x80-\xff]{0,24}")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def detect(
        cls, path: Path, encoding: str | None, note: Note, declared: str | None = None, code_page: str | None = None
    ) -> "TextFile":
        """`declared` is what the file says of itself. Editors keep that when saving as Unicode, so it comes second.

        `code_page` is the recipe's for a file that is not Unicode, and comes third.
        """
        if encoding is None:
            return cls(path, _detect_encoding(path, note, declared, code_page))
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except (LookupError, ValueError):
            raise UserError(str(path), f"there is no encoding `{encoding}`", "use a name such as cp1251") from None
        return cls(path, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)

    @property
    def saved_encoding(self) -> str:
        """The one to write a file like it in: with a byte order mark only if this has one."""
        with open_bytes(self.path) as stream:
            lacks_mark = self.encoding == "utf-8-sig" and stream.read(3) != codecs.BOM_UTF8
        return "utf-8" if lacks_mark else self.encoding

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Opens the text. Bytes that do not decode become lone surrogates, so that only their row is refused."""
        try:
            with open_bytes(self.path) as stream:
                yield io.TextIOWrapper(stream, self.encoding, errors="surrogateescape", newline=newline)
        except UnicodeError as error:
            cause = f"the file is not valid {self.encoding} text ({getattr(error, 'reason', error)})"
            raise UserError(str(self.path), cause, _set_encoding()) from None

    def whole(self) -> str:
        with self.open() as stream:
            text = stream.read(MAX_DOCUMENT_CHARS + 1)
        check_document_size(self.path, len(text))
        return text

    def lines(self, newline: str | None = None) -> Iterator[str]:
        with self.open(newline) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), start=1):
                if len(line) > MAX_ROW_CHARS:
                    raise UserError(f"{self.path}:{number}", too_large().cause, too_large().fix)
                yield line


def check_decoded(text: str) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        raise BadRow(f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not valid in this file's encoding", _set_encoding())


def is_compressed(head: bytes) -> bool:
    return head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd"))


def open_bytes(path: Path) -> IO[bytes]:
    """Opens the file, and decompresses it if its first bytes are those of gzip or zstd."""
    file = path.open("rb")
    head = file.peek(4)[:4]
    return io.BufferedReader(_Expanding(path, file, head), _CHUNK) if is_compressed(head) else file


class _Expanding(io.RawIOBase):
    def __init__(self, path: Path, file: IO[bytes], head: bytes) -> None:
        self.path, self.file, self.stored, self.expanded = path, file, path.stat().st_size, 0
        if head.startswith(b"\x1f\x8b"):
            self.stream: Any = gzip.GzipFile(fileobj=file)
        else:
            import pyarrow

            self.stream = pyarrow.CompressedInputStream(pyarrow.OSFile(str(path)), "zstd")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            chunk = self.stream.read(len(buffer))
        except (OSError, EOFError, zlib.error) as error:
            cause = f"the compressed file is damaged or cut short ({brief(error)})"
            raise UserError(str(self.path), cause, "copy or compress it again") from None
        self.expanded += len(chunk)
        if expands_too_far(self.expanded, self.stored):
            raise expansion_error(self.path)
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self.stream.close()
        self.file.close()
        super().close()


def expansion_error(path: Path) -> UserError:
    fix = "if it really is your data, save it without compression"
    return UserError(str(path), f"the file expands to more than {MAX_EXPANSION} times its size", fix)


def _detect_encoding(path: Path, note: Note, declared: str | None, code_page: str | None) -> str:
    if not (sample := _telling_bytes(path)):
        return "utf-8"
    candidates = (*_UNICODE, _WESTERN, *_OTHERS, *_OTHERS_OF_ASIA)
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=candidates, compat_names=False)
    encoding = guesses[0]["encoding"] or "utf-8"
    if encoding in _UNICODE:
        if encoding == "utf-8" and sample.count(0) > len(sample) / 8:
            raise UserError(str(path), "this is not a text file", "give a file in one of the supported formats")
        return encoding
    as_utf8 = sample.decode("utf-8", "replace")
    if len(re.findall("[^\0-\x7f]", as_utf8)) >= 2 * as_utf8.count("\ufffd"):
        return "utf-8"  # which chardet rules out for one stray byte. That costs its row, and garbles no other
    with suppress(LookupError):
        if declared and (name := codecs.lookup(declared).name) not in _DECLARED_BY_HABIT:
            return TextFile.detect(path, name, note).encoding
    if code_page:
        return TextFile.detect(path, code_page, note).encoding
    western = next((guess["confidence"] for guess in guesses if guess["encoding"] == _WESTERN), -1.0)
    reads_alike = sample.decode(encoding, "replace") == sample.decode(_WESTERN, "replace")
    if western < _NEAR_TIE * guesses[0]["confidence"] and not reads_alike:
        cause = f"the file is not UTF-8, and looks like {encoding}, in which it has {_example(sample, encoding)}"
        cause += f"; in Windows-1252 ({_WESTERN}) that would be {_example(sample, _WESTERN)}"
        raise UserError(str(path), cause, _set_encoding(encoding))
    note(f"{path} is not UTF-8, so it was read as Windows-1252, giving {_example(sample, _WESTERN)}.")
    return _WESTERN


def _telling_bytes(path: Path) -> bytes:
    """ASCII fits every encoding, and much of it drowns the rest. So this is the first text that has more."""
    with open_bytes(path) as stream:
        chunk = next((x for x in iter(lambda: stream.read(_CHUNK), b"") if not x.isascii() or b"\0" in x), b"")
    if b"\0" in chunk or chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return chunk
    return b"\n".join(found[0] for found in islice(_BEYOND_ASCII.finditer(chunk), _SAMPLED_PLACES))


def _example(sample: bytes, encoding: str) -> str:
    found = _BEYOND_ASCII.search(sample)
    return quoted((found[0] if found else sample).decode(encoding, "replace"))


def _set_encoding(name: str = "NAME") -> str:
    in_recipe = f"`train: {{path: FILE, encoding: {name}}}`"
    return f"save it as UTF-8, or name its encoding: {in_recipe} in a recipe, `--encoding {name}` when predicting"
