"""From a cell or a message's part to pictures, and to their places in a conversation."""

import base64
import os
import re
import unicodedata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ft.engine.data.media import ATTACHMENTS, MARK, Messages, attachments_of, filled
from ft.engine.data.pictures.picture import Picture
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import fields_of, parsed
from ft.engine.data.values import is_empty
from ft.errors import quoted

PICTURE_TYPES = ("image", "image_url", "input_image")
_TAG = "<image>"  # in the text of LLaVA's, LLaMA-Factory's and ms-swift's rows
_SOURCE_KEYS = ("bytes", "base64", "data", "source", *PICTURE_TYPES, "url", "path", "file_uri", "value", "content")
_WEB = re.compile(r"(https?|ftp|s3|gs)://", re.IGNORECASE)
_SEPARATOR = re.compile(r"\s*[;|,\n]\s*")
_LONGEST_PATH = 4096


def is_picture_part(kind: str, fields: dict[str, Any]) -> bool:
    """Google's parts say it only in their MIME type."""
    return kind in PICTURE_TYPES or str(fields_of(fields.get(kind)).get("mime_type")).startswith("image/")


def picture_in(value: Any, folder: Path | None) -> Picture | None:
    """None for a part that only marks a place. Without a `folder`, no file may be named."""
    key = ""
    while isinstance(value, dict):
        fields = fields_of(value)
        if "file_id" in fields or "s3_location" in fields:
            raise BadRow("its picture is kept by a service", "download it, and give its path")
        key = next((key for key in (*_SOURCE_KEYS, "inline_data", "file_data") if key in fields), "")
        value = fields.get(key)
    if isinstance(value, bytes):
        return Picture(value, "the row's picture")
    if is_empty(value):
        return None
    if not isinstance(value, str):
        raise BadRow(f"{quoted(value)} is not a picture", "give its path, or a data URL")
    text = value.strip()
    if text[:5].lower() == "data:" or key in ("bytes", "base64", "data"):
        return Picture(_from_base64(text.rpartition(",")[2]), "the row's picture")
    if folder is None:
        raise BadRow("a picture must be given as a data URL, because no file or web address is read")
    if _WEB.match(text):
        fix = "download the pictures first, as with `wget -i addresses.txt -P pictures`, and give their paths"
        raise BadRow(f"the picture {quoted(text)} is a web address, and ft fetches none", fix)
    if len(text) > _LONGEST_PATH:
        raise BadRow("the picture's path is too long to be one", "base64 needs `data:image/png;base64,` in front")
    return Picture(_path(text, folder), text)


def pictures_in(value: Any, folder: Path | None) -> list[Picture]:
    """Those of a cell: one, a list, or several file names with a separator."""
    if isinstance(value, str) and folder and len(value) <= _LONGEST_PATH and not _is_file(value, folder):
        names = list(filter(None, _SEPARATOR.split(value.strip())))
        value = names if any(_is_file(name, folder) for name in names) else parsed(value)
    found = (picture_in(each, folder) for each in (value if isinstance(value, list) else [value]))
    return list(filter(None, found))


def with_pictures(messages: Messages, given: list[Picture]) -> Messages:
    """Gives a row's own pictures to the places that wait for one. Without any, they open the user's first turn."""
    listed: list[Any] = attachments_of(messages)
    if not (given or listed):
        return messages
    if not listed:
        messages = _marked(messages, len(given))
        listed = attachments_of(messages)
    places = sum(each is None for each in listed)
    if places != len(given) and (places or len(given) != len(listed)):  # some rows list them twice
        cause = f"the messages have {places} places for a picture, and the row gives {len(given)}"
        raise BadRow(cause, f"list one picture in the column `images` for each `{_TAG}` or empty image part")
    return filled(messages, given)


def _marked(messages: Messages, count: int) -> Messages:
    tags = [each["content"].count(_TAG) * (each["role"] != "assistant") for each in messages]
    if any(tags):
        return [
            each | {"content": each["content"].replace(_TAG, MARK), ATTACHMENTS: [None] * own} if own else each
            for each, own in zip(messages, tags, strict=True)
        ]
    if (at := next((at for at, each in enumerate(messages) if each["role"] == "user"), None)) is None:
        raise BadRow("the row has a picture, and no turn of the user to put it in", "add one")
    opened = messages[at] | {"content": MARK * count + messages[at]["content"], ATTACHMENTS: [None] * count}
    return [*messages[:at], opened, *messages[at + 1 :]]


def _path(text: str, folder: Path) -> Path:
    """Windows copies a path in quotes and with backslashes, and macOS spells accents as characters of their own."""
    is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'"
    spellings = [text, text[1:-1]] if is_quoted else [text]
    spellings = [url2pathname(urlsplit(x).path) if x.lower().startswith("file://") else x for x in spellings]
    spellings += [each.replace("\\", "/") for each in spellings]
    spellings += [unicodedata.normalize(form, each) for form in ("NFC", "NFD") for each in spellings]
    # Unlike pathlib's, these do not raise for a name like ~photo.png, or for one that is too long.
    paths = (folder / os.path.expanduser(each) for each in spellings)  # noqa: PTH111
    return next(filter(os.path.exists, paths), folder / spellings[-1])


def _is_file(text: str, folder: Path) -> bool:
    return os.path.isfile(_path(text.strip(), folder))  # noqa: PTH113 (it does not raise for a name that is too long)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except ValueError:
        raise BadRow("the picture's data is not base64", "write it like data:image/png;base64,iVBOR...") from None
