"""Processors whose own class cannot be imported without torchvision. The pixels still come from transformers."""

from typing import Any

from transformers import BatchFeature, ProcessorMixin


class _OneText(ProcessorMixin):
    image_token: str

    def pixels_and_texts(self, images: Any, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The tower's inputs, and the text that stands for each picture."""
        raise NotImplementedError

    def __call__(self, images: Any = None, text: Any = None, add_special_tokens: bool = True, **options: Any) -> Any:
        (written,) = [text] if isinstance(text, str) else text
        pixels, texts = self.pixels_and_texts(images, options) if images and images[0] else ({}, [])
        first, *after = written.split(self.image_token) if texts else [written]
        whole = first + "".join(own + rest for own, rest in zip(texts, after, strict=True))
        tokens = self.tokenizer([whole], add_special_tokens=add_special_tokens, return_tensors="pt")
        return BatchFeature({name: tokens[name] for name in ("input_ids", "attention_mask")} | pixels)


class Pixtral(_OneText):
    """Mistral 3's. A picture's text is its grid of tokens, with a mark after each row."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        chat_template: str | None = None,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.patch_size = patch_size
        self.spatial_merge_size = spatial_merge_size
        self.image_token = image_token
        self._row_end = image_break_token
        self._end = image_end_token

    def pixels_and_texts(self, images: Any, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        edge = self.patch_size * self.spatial_merge_size
        limit = {"size": options["size"]} if options.get("size") else {}
        pixels = dict(self.image_processor(images, patch_size=edge, return_tensors="pt", **limit))
        grids = (
            [self.image_token * int(width // edge)] * int(height // edge) for height, width in pixels["image_sizes"]
        )
        return pixels, [self._row_end.join(rows) + self._end for rows in grids]


class Gemma4(_OneText):
    """For transformers 5.17, which GPU images have."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.image_token = tokenizer.image_token

    def pixels_and_texts(self, images: Any, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        limit = {"max_soft_tokens": options["max_soft_tokens"]} if "max_soft_tokens" in options else {}
        pixels = dict(self.image_processor(images, do_convert_rgb=True, return_tensors="pt", **limit))
        features = (self.image_token * int(count) for count in pixels.pop("num_soft_tokens_per_image"))
        return pixels, [self.tokenizer.boi_token + text + self.tokenizer.eoi_token for text in features]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        inputs = super().__call__(*arguments, **options)
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.tokenizer.image_token_id).long()
        return inputs
