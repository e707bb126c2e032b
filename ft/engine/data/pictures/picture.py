"""One picture: where its bytes are, and how they become what a person sees."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from ft.engine.data.media import Attachment, Part
from ft.engine.data.read.record import BadRow
from ft.errors import brief

PICTURES = "pictures"
USE_A_VISION_MODEL = "choose a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # not EPS, for which Pillow runs Ghostscript
_THUMBNAIL = (160, 160)
_COMPACT = (2048, 2048)
_MOST_LOSSLESS_PIXELS = 1 << 20


class Picture(Attachment):
    kind = PICTURES
    part_type = "image"

    def read(self) -> bytes:
        if not isinstance(path := self.content, Path):
            return bytes(path)
        try:
            if not path.is_file():
                raise BadRow(f"there is no picture at {path}", "paths are relative to the data file; fix this one")
            if path.stat().st_size > MAX_BYTES:
                raise BadRow(f"{self.name} is larger than {MAX_BYTES >> 20} MB", "scale it down")
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise BadRow(f"{self.name} cannot be read ({brief(error)})", "check its path and permissions") from None

    def decoded(self, data: bytes | None = None) -> Image.Image:
        return decode(self.read() if data is None else data, self.name)

    def pixels(self) -> int:
        with _opened(self.read(), self.name) as image:
            return image.width * image.height

    def preview(self) -> str:
        image = self.decoded()
        image.thumbnail(_THUMBNAIL)
        return data_url(image, "jpeg")

    def data_url(self) -> str:
        return data_url(self.decoded(), "png")

    def openai_part(self, *, compact: bool = False) -> Part:
        image = self.decoded()
        is_reduced = compact and image.width * image.height > _MOST_LOSSLESS_PIXELS
        if is_reduced:
            image.thumbnail(_COMPACT)
        return {"type": "image_url", "image_url": {"url": data_url(image, "jpeg" if is_reduced else "png")}}

    def refusal(self) -> BadRow:
        fix = f"leave it out, or {USE_A_VISION_MODEL}, and train it with pictures"
        return BadRow("the row has a picture, and the model takes only text", fix)


def measure(data: bytes, name: str) -> tuple[int, int]:
    """The upright width and height. It takes every step of `decode`, so that any fault of the picture shows."""
    with warnings.catch_warnings(action="ignore"), _opened(data, name) as image:
        size = image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        _as_seen(image)
    return size[::-1] if is_turned else size


def decode(data: bytes, name: str) -> Image.Image:
    """The picture in RGB, upright, and on white where it is transparent."""
    with _opened(data, name) as stored:
        return _as_seen(stored)


def _as_seen(stored: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def data_url(image: Image.Image, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encoded(image, kind)).decode()}"


def encoded(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    too_large = BadRow(f"{name} has more than {MAX_PIXELS:,} pixels", "scale it down")
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if getattr(image, "is_animated", False) and image.format != "MPO":  # which is a phone's JPEG
                raise BadRow(f"{name} has several pages or frames", "save those that count as pictures of their own")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        fix = "save it as JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF; HEIC, PDF and SVG have to be converted"
        raise BadRow(f"{name} is not a picture in a known format", fix) from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # Pillow passes on whatever its parsers raise
        raise BadRow(f"{name} is damaged or cut off ({brief(error)})", "copy or save it again") from None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values at 255, which leaves nearly everything white."""
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    highest = 65535 if image.mode.startswith("I;16") else next(x for x in (1, 255, 65535, np.inf) if values.max() <= x)
    white = values.max() if highest == np.inf else highest
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
