"""Models with random weights at real shapes, and rows for them. Without a GPU all are tiny."""

import gc
import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ft.recipes.load import load_recipe
from ft.tools.tiny import tiny_tokenizer

FOLDER = Path(tempfile.mkdtemp())  # `gpu_check.py` points TMPDIR at a folder that it removes
HAS_GPU = torch.cuda.is_available()


def qwen3(hidden, inner, layers, heads, kind="qwen3", **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8}
    return {"model_type": kind, "vocab_size": 151_936, "tie_word_embeddings": True, **sizes, **attention, **more}


DELTA_RULE = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "head_dim": 256, "vocab_size": 248_320}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False}
SHAPES = {
    "0.6B": qwen3(1024, 3072, 28, 16),
    "small": qwen3(1024, 3072, 2, 16),  # the same kernels as 0.6B
    "1.7B": qwen3(2048, 6144, 28, 16),
    "8B": qwen3(4096, 12288, 36, 32, tie_word_embeddings=False),
    "hybrid": qwen3(2048, 6144, 24, 8, "qwen3_5_text", num_key_value_heads=2, **DELTA_RULE),  # Qwen3.5 2B
    "experts": qwen3(2048, 6144, 8, 32, "qwen3_moe", num_key_value_heads=4, **EXPERTS),  # 8 layers of 30B-A3B
}
SHAPES["small hybrid"] = SHAPES["hybrid"] | {"num_hidden_layers": 4}
SHAPES["small experts"] = SHAPES["experts"] | {"num_hidden_layers": 1}
# What replaces those sizes without a GPU.
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 300}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROWS = 8
ROW_TOKENS = 2048 if HAS_GPU else 32
CHAT_TOKENS = 200 if HAS_GPU else 16


def long_row(generator, vocabulary):
    """It shares nothing, and every token is supervised."""
    return {"input_ids": generator.choices(range(vocabulary), k=ROW_TOKENS)}


def very_long_row(generator, vocabulary):
    return {"input_ids": generator.choices(range(vocabulary), k=8 * ROW_TOKENS)}


def chat_row(generator, vocabulary):
    """Like a word problem and its answer under a chat template: lengths vary, and the first third is the prompt."""
    ids = [1, 2, 3, *generator.choices(range(vocabulary), k=round(CHAT_TOKENS * generator.lognormvariate(0, 0.35)))]
    return {"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]}


def short_row(generator, vocabulary):
    """Like a sentence and its label."""
    ids = generator.choices(range(vocabulary), k=CHAT_TOKENS // 4)
    return {"input_ids": ids, "labels": [-100] * (len(ids) - 3) + ids[-3:]}


def question_row(generator, vocabulary):
    return {"prompt": "Is this so? " * generator.randint(1, CHAT_TOKENS // 8) + str(generator.random())}


def pair_row(generator, vocabulary):
    return question_row(generator, vocabulary) | {"chosen": "Yes, it is.", "rejected": "No."}


def rated_row(generator, vocabulary):
    return question_row(generator, vocabulary) | {"completion": "Yes, it is.", "label": generator.random() < 0.5}


def saved_model(shape):
    """The model's folder. It is made when it is first asked for, and after it has been removed."""
    folder = FOLDER / shape
    if not folder.exists():
        sizes = {name: size if HAS_GPU else TINY.get(name, size) for name, size in SHAPES[shape].items()}
        torch.manual_seed(0)
        with torch.device("cuda" if HAS_GPU else "cpu"):
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes, dtype="bfloat16")).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        release()
    return folder


def recipe_for(shape, row=long_row, steps=6, **blocks):
    """Each of `blocks` is merged over the usual one."""
    folder = saved_model(shape)
    vocabulary = AutoConfig.from_pretrained(folder).vocab_size
    generator = random.Random(0)
    rows = (row(generator, vocabulary) for _ in range(ROWS * steps))
    (FOLDER / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.rmtree(FOLDER / "run", ignore_errors=True)
    values = {"data": FOLDER / "rows.jsonl", "output": FOLDER / "run", **blocks}
    values["model"] = {"name": folder, **blocks.get("model", {})}
    values["engine"] = {"processes": 1, **blocks.get("engine", {})}
    return load_recipe(values)


def silently(event):
    """A report that shows nothing."""


def release():
    gc.collect()
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
