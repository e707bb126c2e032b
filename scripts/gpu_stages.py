"""The stages of `gpu_check.py`. Each returns whether it passed, and what to say of it."""

import gc
import json
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ft.backends.attention import backend_problem, fastest_first
from ft.engine.model.flat import FlatWeights
from ft.engine.model.load import adapted
from ft.engine.plan.verify import Comparison
from ft.engine.store.folder import RunFolder, StartFlags
from ft.engine.sweep.run import run_sweep
from ft.engine.train.job import prepare
from ft.engine.train.method import build_method
from ft.engine.train.step import Stepper
from ft.errors import RunError
from ft.recipes.grid import Combination
from ft.recipes.load import load_recipe
from ft.tools.bench.benchmark import Options, benchmark_for, other_peers
from ft.tools.bench.generation import time_generation
from ft.tools.bench.kernels import time_kernels
from ft.tools.tiny import tiny_tokenizer

FOLDER = Path(sys.argv[1])
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def qwen3(hidden, inner, layers, heads, kind="qwen3", **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8}
    return {"model_type": kind, "vocab_size": 151_936, "tie_word_embeddings": True, **sizes, **attention, **more}


DELTA_RULE = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "head_dim": 256, "vocab_size": 248_320}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False}
SHAPES = {
    "0.6B": qwen3(1024, 3072, 28, 16),
    "1.7B": qwen3(2048, 6144, 28, 16),
    "8B": qwen3(4096, 12288, 36, 32, tie_word_embeddings=False),
    "hybrid": qwen3(2048, 6144, 24, 8, "qwen3_5_text", num_key_value_heads=2, **DELTA_RULE),  # Qwen3.5 2B
    "experts": qwen3(2048, 6144, 8, 32, "qwen3_moe", num_key_value_heads=4, **EXPERTS),  # 8 layers of 30B-A3B
}
# What replaces those sizes without a GPU.
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 300}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GOALS = {"0.6B": "1.5x Unsloth", "1.7B": "1.3x Unsloth", "8B": "1.15x Unsloth", "chat": "20 ms"}  # on an H100
GOALS |= dict.fromkeys(("hybrid", "experts"), "1.3x Unsloth")
ROWS, ROW_TOKENS, CHAT_TOKENS = (8, 2048, 200) if HAS_GPU else (8, 32, 16)
WARM_UP_STEPS = 2


def long_row(generator, vocabulary):
    """It shares nothing, and every token is supervised."""
    return {"input_ids": generator.choices(range(vocabulary), k=ROW_TOKENS)}


def chat_row(generator, vocabulary):
    """Like a word problem and its answer under a chat template: lengths vary, and the first third is the prompt."""
    ids = [1, 2, 3, *generator.choices(range(vocabulary), k=round(CHAT_TOKENS * generator.lognormvariate(0, 0.35)))]
    return {"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]}


def short_row(generator, vocabulary):
    """Like a sentence and its label."""
    ids = generator.choices(range(vocabulary), k=CHAT_TOKENS // 4)
    return {"input_ids": ids, "labels": [-100] * (len(ids) - 3) + ids[-3:]}


def recipe_for(shape, row=long_row, steps=6, **engine):
    """Its model folder has no weights."""
    sizes = {name: size if HAS_GPU else TINY.get(name, size) for name, size in SHAPES[shape].items()}
    config = AutoConfig.for_model(**sizes, dtype="bfloat16")
    config.save_pretrained(FOLDER / shape)
    tiny_tokenizer().save_pretrained(FOLDER / shape)
    generator = random.Random(0)
    rows = (row(generator, config.vocab_size) for _ in range(ROWS * steps))
    (FOLDER / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = {"model": FOLDER / shape, "data": FOLDER / "rows.jsonl", "output": FOLDER / "run"}
    return load_recipe({**paths, "engine": {"processes": 1, **engine}})


def random_network(job):
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(job.base.config, dtype=getattr(torch, job.planner.needs.dtype))


def loaded(recipe):
    job = prepare(recipe, lambda event: None)
    network = random_network(job)
    model = adapted(network, job.base, DEVICE, network.dtype)
    model.flat = FlatWeights(model.trainable.values())
    return job, model, Comparison(model, time.time())  # so that no earlier pass is taken for this one


def train(recipe):
    """The losses and gradient norms, and the plan."""
    job, model, compare = loaded(recipe)
    plan, figures = job.planner.verified(compare), []
    with model.using(plan.route):
        method, plan = build_method(job, model, plan, None)
        stepper = Stepper(model, method, job.recipe.train)
        optimizer = torch.optim.AdamW(model.trainable.values(), 1e-3, fused=True)
        for step in job.schedule:
            result = stepper.backward(step)
            optimizer.step()
            figures += [result.loss, result.grad_norm]
    return torch.tensor(figures), plan


def command(name):
    result = subprocess.run([sys.executable, "-m", "ft", name], capture_output=True, text=True)
    return result.returncode == 0, result.stdout + result.stderr


def backends():
    """The comparison that starts a run, for each backend that this machine has."""
    job, _, compare = loaded(recipe_for("0.6B"))
    planner, problems, lines = job.planner, [], []
    kernels = ["torch", *["triton"] * ("triton" in planner.hardware.installed)]
    for name in ("triton", *fastest_first(planner.hardware)):
        if missing := backend_problem(name, planner.hardware, planner.needs, lambda *_: None):
            lines.append(f"{name}: left out, because it {missing}")
            continue
        for each in kernels:
            problems.append(compare(replace(job.provisional_plan.route, attention=name, kernels=each, picks={})))
            lines.append(f"{name}, with {each} kernels: {problems[-1] or 'matches plain PyTorch'}")
    return not any(problems), "\n".join(lines)


def graphs():
    """Replayed steps against eager ones, with and without recomputation. On a CPU, all are eager."""
    eager, _ = train(recipe_for("0.6B", chat_row, cuda_graphs=False))
    errors = {
        recompute: float(
            (train(recipe_for("0.6B", chat_row, cuda_graphs=HAS_GPU, recompute=recompute))[0] / eager - 1).abs().max()
        )
        for recompute in ("none", "all")
    }
    lines = (
        f"recompute {name}: loss and gradient norm differ by at most {error:.1e}" for name, error in errors.items()
    )
    return max(errors.values()) < 0.03, "\n".join(lines)


def kernels():
    table = time_kernels(prepare(recipe_for("1.7B"), lambda event: None))
    return all(each["relative_error"] < 0.03 for each in table["operations"].values()), json.dumps(table, indent=1)


def generate():
    """Sampled tokens a second, beside transformers' `generate`."""
    recipe = recipe_for("0.6B")
    random_network(prepare(recipe, lambda event: None)).save_pretrained(recipe.model.name)
    batches = time_generation(recipe, 2 if HAS_GPU else 1, lambda event: None)["batches"]
    shutil.rmtree(recipe.model.name)
    lines = [
        f"{each['rows']} rows, {side}: {1000 * each['rows'] / rate:.2f} ms a token"
        for each in batches
        for side, rate in each["tokens_per_second"].items()
    ]
    return not HAS_GPU or batches[-1]["speedup"] > 1, "\n".join([*lines, "the goal on an H100 is 2.5 ms for 64 rows"])


def sweep():
    """A step of eight adapters side by side, beside eight steps of one."""
    steps, rates = 40 if HAS_GPU else WARM_UP_STEPS + 1, [1e-5 * number for number in range(1, 9)]
    recipe = recipe_for("0.6B", short_row, steps)
    random_network(prepare(recipe, lambda event: None)).save_pretrained(recipe.model.name)
    seconds, losses, sharing = {}, {}, {}
    for count in (1, 8):
        trains = ({"learning_rate": rate} for rate in rates[:count])
        values = recipe.model_dump(exclude_unset=True) | {"output": FOLDER / f"sweep-{count}"}
        grid = [Combination(train, load_recipe(values | {"train": train})) for train in trains]
        run_sweep(grid, StartFlags(), lambda event: None, keep_all=True)
        first = RunFolder(FOLDER / f"sweep-{count}" / "trial-1")
        seconds[count] = median(line["seconds"] for line in first.metrics()[WARM_UP_STEPS:])
        losses[count], sharing = first.metrics()[-1]["loss"], first.record()["plan"].get("sweep", {})
        release()
    shutil.rmtree(recipe.model.name)
    lines = [
        f"{count} at once: {1000 * seconds[count]:.1f} ms a step, last loss {losses[count]:.4f}" for count in seconds
    ]
    lines.append(
        f"{sharing.get('choice', 1)} trials shared a pass: {8 * seconds[1] / seconds[8]:.1f}x as fast as in turn"
    )
    return sharing.get("choice") == 8 and abs(losses[8] / losses[1] - 1) < 0.02, "\n".join(lines)


def benchmark(name):
    """A real run of ft, and of Unsloth and Liger Kernel where they are installed, or else of plain TRL."""
    shape, row, steps = ("0.6B", chat_row, 60) if name == "chat" else (name, long_row, 8)
    steps = steps if HAS_GPU else WARM_UP_STEPS + 1
    recipe = recipe_for(shape, row, steps + 1)
    random_network(prepare(recipe, lambda event: None)).save_pretrained(recipe.model.name)
    release()
    with benchmark_for(recipe, Options(steps), lambda event: None) as held:
        runs, lines = {"ft": held.time_ft()}, []
        record, tokens = RunFolder(held.folder / "run").record(), mean(step.tokens for step in held.steps)
        for peer in other_peers(recipe, held.job.planner.hardware) or [None]:
            try:
                runs[peer or "trl"], settings = time_peer(held, peer, is_ragged=name == "chat")
                lines.append(f"{peer or 'trl'} ran with {settings}")
            except RunError as error:
                lines.append(str(error))
    shutil.rmtree(recipe.model.name)
    seconds = {side: step_seconds(run) for side, run in runs.items()}
    figures = [
        f"{side}: {1000 * seconds[side]:.1f} ms a step, {tokens / seconds[side]:,.0f} tokens/s, "
        f"{run.peak_memory / 1e9:.1f} GB, first loss {run.losses[0]:.4f}"
        + f"; ft is {seconds[side] / seconds['ft']:.2f}x as fast"
        * (side != "ft")
        for side, run in runs.items()
    ]
    lines += [
        f"the goal on an H100 is {GOALS[name]}",
        f"ft's estimate was {record['memory']['peak_bytes'] / 1e9:.1f} GB",
    ]
    lines += [f"{key}: {each['choice']} ({each['reason']})" for key, each in record["plan"].items()]
    lines.append(f"picks: {json.dumps(record['route']['picks'])}")
    agree = all(abs(run.losses[0] / runs["ft"].losses[0] - 1) < 0.01 for run in runs.values())
    return agree and len(runs) > 1, "\n".join(figures + lines)


def time_peer(held, peer, is_ragged):
    """The most rows at once that fit without recomputation. Ragged rows are tried padded and end to end."""
    for size in (ROWS, ROWS // 2, ROWS // 4):
        tried, failure = [], None
        for padding_free in (False, True) if is_ragged and HAS_GPU else (False,):
            settings = {"micro_batch": size, "padding_free": padding_free, "recompute": False}
            try:
                tried.append((held.time_peer(settings, peer), settings))
            except RunError as error:
                failure = error
        if tried:
            return min(tried, key=lambda each: step_seconds(each[0]))
        if "out of memory" not in str(failure):
            break
    raise failure


def step_seconds(run):
    return median(run.step_seconds[WARM_UP_STEPS:])


def release():
    gc.collect()
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


STAGES = {each.__name__: each for each in (backends, graphs, kernels, generate, sweep)}
STAGES |= {name: partial(command, name) for name in ("doctor", "canary")}
STAGES |= {name: partial(benchmark, name) for name in GOALS}

for stage in sys.argv[2:]:
    is_ok, text = STAGES[stage]()
    print(f"\ngpu-check: {json.dumps({'ok': is_ok, 'text': text})}", flush=True)
    release()
