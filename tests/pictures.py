"""Tiny vision-language checkpoints, rows with pictures, and plain transformers as the reference."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, set_seed

from ft.engine.model.load import load_model
from ft.engine.model.vision.processor import load_processor
from ft.tools.tiny import save_tiny_model, tiny_tokenizer
from tests.checkpoints import _DELTA, _GEMMA4
from tests.support import job_for, write_jsonl

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_TOWER |= {"initializer_range": 0.2}
_TILES = {
    "tokens": {"image_token": "<image>"},
    "more": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "config": {"vision_config": {**_TOWER, "image_size": 32}, "scale_factor": 2, "pad_token_id": 0},
    "images": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "processor": {"image_seq_len": 4},
}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 8, "initializer_range": 0.2}
_QWEN3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 16}
_GRID = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"},
    "more": ["<|vision_end|>", "<|video_pad|>"],
    "place": "<|vision_start|><|image_pad|><|vision_end|>",
    "image_type": "Qwen2VL",
    "images": {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 4096}},
}
_GEMMA = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_CLIP = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_LLAVA = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
FAMILIES = {
    "idefics3": {**_TILES, "image_type": "Idefics3"},
    "qwen2_5_vl": {
        **_QWEN,
        "text": ("qwen2", {**_GRID, "head_dim": ..., "model_type": "qwen2_5_vl_text"}),
        "images": {"patch_size": 8, "min_pixels": 256, "max_pixels": 4096},
        "config": {"vision_config": {**_QWEN_TOWER, "window_size": 32, "fullatt_block_indexes": [1]}},
    },
    "qwen3_vl": {
        **_QWEN,
        "text": ("qwen3", {**_GRID, "model_type": "qwen3_vl_text"}),
        "config": {"vision_config": {**_QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]}},
    },
    "qwen3_vl_moe": {
        **_QWEN,
        "text": (
            "qwen3_moe",
            {**_GRID, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
            | {"model_type": "qwen3_vl_moe_text"},
        ),
        "config": {"vision_config": {**_QWEN3_TOWER, "deepstack_visual_indexes": [0]}},
    },
    "qwen3_5": {
        **_QWEN,
        "text": (
            "qwen3_5_text",
            _DELTA | {"rope_parameters": _GRID["rope_parameters"] | {"partial_rotary_factor": 1.0}},
        ),
        "config": {"vision_config": _QWEN3_TOWER},
    },
    "gemma3": {
        "tokens": _GEMMA,
        "place": "<boi>",
        "text": ("gemma3_text", _WINDOWED),
        "config": {"vision_config": {**_TOWER, "image_size": 32, "vision_use_head": False}, "mm_tokens_per_image": 4},
        "image_type": "Gemma3",
        "images": {"size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "tokens": _GEMMA | {"audio_token": "<sound>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "text": ("gemma4_text", _GEMMA4 | {"vocab_size_per_layer_input": 272, "use_bidirectional_attention": "vision"}),
        "config": {
            "vision_config": {**_TOWER, "patch_size": 2, "num_key_value_heads": 2, "head_dim": 8}
            | {"position_embedding_size": 64, "pooling_kernel_size": 2}
        },
        "image_type": "Gemma4",
        "images": {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]"},
        "more": ["[IMG_BREAK]", "[IMG_END]"],
        "text": ("mistral", {}),
        "config": {"vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 64}},
        "image_type": "Pixtral",
        "images": {"size": {"longest_edge": 64}, "patch_size": 8},
        "processor": {"patch_size": 8, "spatial_merge_size": 2},
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "config": {"vision_config": {**_TOWER, "model_type": "clip_vision_model", "image_size": 16}},
        "image_type": "CLIP",
        "images": _CLIP,
        "processor": _LLAVA,
    },
}
FAMILIES["smolvlm"] = {**_TILES, "image_type": "SmolVLM"}
FAMILIES["vipllava"] = FAMILIES["llava"] | {"config": FAMILIES["llava"]["config"] | {"vision_feature_layers": [-2, -1]}}
UNKNOWN = "vipllava"
PREFIX_MODELS = {
    "paligemma": {
        "tokens": {"image_token": "<image>", "bos_token": "<bos>"},
        "text": ("gemma", {}),
        "config": {"vision_config": {**_TOWER, "image_size": 16, "vision_use_head": False}, "projection_dim": 32},
        "image_type": "Siglip",
        "images": {"size": {"height": 16, "width": 16}, "image_seq_length": 4},
    }
}


def save_vision_model(kind="idefics3", folder="base", seed=0, calls=()):
    """With `calls`, it often makes one of them in `chatml`: each is one token, and many tokens end a turn."""
    family, tokenizer, folder = (FAMILIES | PREFIX_MODELS)[kind], tiny_tokenizer(), Path(folder).absolute()
    tokenizer.add_tokens([*family["tokens"].values(), *family.get("more", ())], special_tokens=True)
    tokenizer.add_tokens([f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls])
    stops = [f"<|stop{number}|>" for number in range(len(calls))]
    tokenizer.add_tokens(stops, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACE", family.get("place", family["tokens"]["image_token"]))
    text_kind, settings = family.get("text", ("llama", {}))
    own = {name: value for name, value in settings.items() if name != "model_type"}
    save_tiny_model(folder, text_kind, tokenizer, vocab_size=272 + 2 * len(calls), pad_token_id=0, **own)
    _update(folder / "tokenizer_config.json", extra_special_tokens=family["tokens"], pad_token="!")
    text = json.loads((folder / "config.json").read_text()) | {"model_type": settings.get("model_type", text_kind)}
    token = tokenizer.convert_tokens_to_ids(family["tokens"]["image_token"])
    config = AutoConfig.for_model(kind, text_config=text, tie_word_embeddings=False, **family["config"])
    config.image_token_id = token
    set_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():  # so that pictures matter: some start at or near zero
        if weight.ndim > 1 and any(part in name for part in ("project", "connector", "merger", "embed_vision")):
            torch.nn.init.normal_(weight, std=0.2)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", *stops])
    model.save_pretrained(folder)
    _update(
        folder / "preprocessor_config.json",
        image_processor_type=f"{family['image_type']}ImageProcessor",
        **family["images"],
    )
    _update(folder / "processor_config.json", **family.get("processor", {}))
    return folder


def _update(file, **settings):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def noise(seed, size=(48, 32)):
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(4, 6, 3), dtype=np.uint8)).resize(size)


def draw(seed, size=(48, 32), name=None):
    path = Path(name or f"{seed}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    noise(seed, size).save(path)
    return str(path)


def picture_rows():
    """Three steps of four. Rows have the same words and different pictures, the same picture, two, or none."""
    first, second, tall = draw(1), draw(2), draw(3, (32, 64))
    asked = [([first], "What?"), ([second], "What?"), ([first], "Why?"), ([], "And no picture?")]
    asked += [([], f"Only text, {count}?") for count in range(4)]
    asked += [([tall, first], "Which?"), ([first, first], "Which?"), ([tall], "Where?"), ([second], "What?")]
    return [{"images": x, "prompt": text, "completion": f"It is {at}."} for at, (x, text) in enumerate(asked)]


def write_pictures(path="rows.jsonl"):
    return write_jsonl(path, picture_rows())


def started_adapter(base, vision="frozen"):
    """The adapter that ft would make, with B not zero."""
    job = job_for(base, data={"train": write_pictures()}, lora={"r": 4}, train={"vision": vision})
    load_model(job.base, "cpu", "float32").module.save_pretrained("adapter")
    weights, generator = load_file(file := "adapter/adapter_model.safetensors"), torch.Generator().manual_seed(0)
    noise = {key: 0.05 * torch.randn(x.shape, generator=generator) for key, x in weights.items() if "lora_B" in key}
    save_file({key: x.clone() for key, x in weights.items()} | noise, file)
    return Path("adapter").absolute()


class Plain:
    """The checkpoint's own processor and class, one row at a time."""

    def __init__(self, base, adapter=None, **options):
        self.processor = load_processor(str(base), {}, AutoConfig.from_pretrained(base), None).own
        model = AutoModelForImageTextToText.from_pretrained(base, attn_implementation="eager", **options)
        self.model = (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()

    def inputs(self, row, answer=None, closing=""):
        parts = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"]}]
        chat = [{"role": "user", "content": parts}]
        text = self.processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        images = {"images": [[Image.open(x).convert("RGB") for x in row["images"]]]} if row["images"] else {}
        return self.processor(
            text=[text + ("" if answer is None else f"{answer}<|im_end|>{closing}")], **images, return_tensors="pt"
        )

    def logits(self, row, answer):
        """Those that predict the answer and the end of its turn."""
        return self.model(**self.inputs(row, answer), use_cache=False).logits[0, -len(answer.encode()) - 2 : -1].float()

    def log_probs(self, row, answer):
        targets = self.processor.tokenizer(f"{answer}<|im_end|>", return_tensors="pt")["input_ids"][0]
        return -torch.nn.functional.cross_entropy(self.logits(row, answer), targets, reduction="none")

    @torch.no_grad()
    def greedy(self, row, count):
        inputs = self.inputs(row)
        return self.model.generate(**inputs, max_new_tokens=count, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()

    def training(self, rows, loss_of=None):
        """The loss and the gradient norm of each step, as `support.recipe_for` has them."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer, history = torch.optim.AdamW(weights, 3e-3, weight_decay=0), []
        for step in (rows[start : start + 4] for start in range(0, len(rows), 4)):
            loss = loss_of(step) if loss_of else -torch.cat([self.log_probs(x, x["completion"]) for x in step]).mean()
            loss.backward()
            history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
            optimizer.step()
            optimizer.zero_grad()
        return history


def broken_pictures():
    """Files whose pixels can be read, and that fail only on the way to RGB."""

    def saved(image, kind, **options):
        image.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "profile.jpg": saved(Image.new("CMYK", (32, 32)), "jpeg", icc_profile=b"no profile" * 20),
        "nan.tiff": saved(Image.new("F", (32, 32), float("nan")), "tiff"),
        "infinite.tiff": saved(Image.new("F", (32, 32), float("inf")), "tiff"),
        "exif.webp": saved(Image.new("RGB", (32, 32)), "webp", exif=exif.tobytes()[:12]),
    }
