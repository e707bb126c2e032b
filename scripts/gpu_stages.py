"""The stages of `gpu_check.py` that check results. Each returns whether it passed, and what to say of it.

As a program, it runs the stages that it is given, those of `gpu_timings.py` too.
"""

import json
import math
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from ft.backends.attention import backend_problem, fastest_first
from ft.engine.core.events import Notice
from ft.engine.generation.requests import Request
from ft.engine.methods.method import method_class
from ft.engine.model.load import load_model
from ft.engine.plan.verify import Comparison
from ft.engine.store.folder import RunFolder
from ft.engine.train.job import prepare
from ft.engine.train.load import own_device
from ft.engine.train.method import build_method
from ft.engine.train.run import run_recipe
from ft.engine.train.step import Stepper
from ft.errors import brief
from ft.recipes.methods import ANSWERS, METHODS, PAIRS, PROMPTS, RATED
from scripts import gpu_mesh, gpu_timings
from scripts.gpu_inputs import (
    FOLDER,
    HAS_GPU,
    chat_row,
    pair_row,
    question_row,
    rated_row,
    recipe_for,
    release,
    saved_model,
    silently,
    very_long_row,
)

ROW_OF = {ANSWERS: chat_row, PAIRS: pair_row, RATED: rated_row, PROMPTS: question_row}
FAST_ROUTE = {"attention": "triton", "kernels": "triton", "joined": True, "graphs": True}
BAIT_BLOCKS = 16
BAIT_BYTES = 32 << 20 if HAS_GPU else 32  # cuBLAS's workspace on an H100


def command(name):
    result = subprocess.run([sys.executable, "-m", "ft", name], capture_output=True, text=True)
    return result.returncode == 0, result.stdout + result.stderr


def methods():
    """A real run of each method."""
    return _runs({method: (method, "small", {}) for method in METHODS})


def layers():
    """Real runs that sample and train through the scan, the experts and 4-bit weights."""
    runs = {name: ("grpo", f"small {name}", {}) for name in ("hybrid", "experts")}
    if find_spec("bitsandbytes"):
        runs["4 bits"] = "grpo", "small", {"quantize": "4bit"}
    return _runs(runs)


def _runs(runs):
    lines = []
    for name, (method, shape, model) in runs.items():
        try:
            problem = _run_problem(_recipe_of(method, shape, model=model))
        except Exception as error:  # the other runs may still work
            problem = brief(error)
        lines.append(f"{name}: {problem or 'works'}")
        release()
    return all(line.endswith(": works") for line in lines), "\n".join(lines)


def _recipe_of(method, shape, **blocks):
    (FOLDER / "rewards.py").write_text("def odd(completion_ids, **_):\n    return [x[0] % 7 for x in completion_ids]\n")
    # With `beta`, the reference's graphs are captured after the sampler's, and the first ones are dropped.
    grpo = {"rewards": [f"{FOLDER / 'rewards.py'}:odd"], "generations": 2, "max_new_tokens": 4, "beta": 0.04}
    settings = {"grpo": {"grpo": grpo}, "distill": {"distill": {"teacher": saved_model(shape)}}}.get(method, {})
    return recipe_for(shape, ROW_OF[METHODS[method].rows], 3, method=method, **settings, **blocks)


def _run_problem(recipe):
    events = []
    folder = RunFolder(run_recipe(recipe, overwrite=True, report=events.append).output)
    steps = [line for line in folder.metrics() if "loss" in line]
    expected = method_class(recipe.method).first_loss
    if expected is not None and not math.isclose(steps[0]["loss"], expected, abs_tol=0.02):
        return f"its first loss is {steps[0]['loss']:.4f}, and should be {expected:.4f}"
    if not (HAS_GPU and torch.cuda.get_device_capability() >= (8, 0)):
        return None
    plan = folder.record()["plan"]
    is_sampled_slowly = "sampler" in plan and (plan["sampler"]["choice"] != "ft" or not plan["cuda_graphs"]["choice"])
    if is_sampled_slowly or not FAST_ROUTE.items() <= folder.record()["route"].items():
        reasons = [
            f"{key}: {plan[key]['reason']}" for key in ("attention", "kernels", "sampler", "cuda_graphs") if key in plan
        ]
        notices = [event.text for event in events if isinstance(event, Notice)]
        return "\n  ".join(["it lost a fast path", *reasons, *notices])
    return None


def _loaded(recipe):
    job = prepare(recipe, silently)
    return job, load_model(job.base, own_device(job), job.planner.needs.dtype)


def backends():
    """The comparison that starts a run, for each backend that this machine has."""
    job, model = _loaded(recipe_for("0.6B"))
    compare = Comparison(model, None)
    planner = job.planner
    problems = []
    lines = []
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
    """Replayed steps against eager ones: as they are, with recomputation, and with all graphs dropped after each."""
    eager = _trained(cuda_graphs=False)
    replayed = {
        "replayed": _trained(cuda_graphs=True),
        "recomputed": _trained(cuda_graphs=True, recompute="all"),
        "dropped after each step": _trained(cuda_graphs=True, drops=True),
    }
    errors = {name: float(np.abs(figures / eager - 1).max()) for name, figures in replayed.items()}
    lines = [f"{name}: loss and gradient norm differ by at most {error:.1e}" for name, error in errors.items()]
    problem = _sampler_problem()
    lines.append(f"after the training graphs are dropped, the sampler {problem or 'draws the same tokens'}")
    return all(error < 0.03 for error in errors.values()) and not problem, "\n".join(lines)


def offload():
    """Each level against the same steps with nothing offloaded, on rows of several tiles and more layers than slots."""
    cases = {"16 bits": ({}, ("activations", "weights", "all")), "every weight": ({"lora": False}, ("all",))}
    if find_spec("bitsandbytes"):
        cases["4 bits"] = {"model": {"quantize": "4bit"}}, ("all",)
    lines = []
    errors = []
    for name, (blocks, levels) in cases.items():
        expected = _offloaded("none", blocks)[0]
        for level in levels:
            figures, remark = _offloaded(level, blocks)
            errors.append(float(np.abs(figures / expected - 1).max()))
            lines.append(f"{name}, {level}: loss and gradient norm differ by at most {errors[-1]:.1e}; {remark}")
    return all(error < 0.03 for error in errors), "\n".join(lines)


def _offloaded(level, blocks):
    """Each step's loss and gradient norm, and what the run took."""
    release()
    engine = {"offload": level, "cuda_graphs": False}
    recipe = recipe_for("0.6B", very_long_row, 3, engine=engine, train={"batch_size": 1, "max_steps": 3}, **blocks)
    folder = RunFolder(run_recipe(recipe, overwrite=True, report=silently).output)
    steps = [line for line in folder.metrics() if "loss" in line]
    record = folder.record()
    if level in ("activations", "all") and not record["route"]["tiled"]:
        raise RuntimeError(f"`{level}` lost its tiles: {record['plan']['micro_batch_tokens']['reason']}")
    remark = f"{steps[-1]['seconds']:.2f} s a step, estimated at {record['memory']['peak_bytes'] / 1e9:.1f} GB"
    if HAS_GPU:
        remark += f", with a peak of {torch.cuda.max_memory_reserved() / 1e9:.1f} GB"
    return np.array([(line["loss"], line["grad_norm"]) for line in steps]), remark


@contextmanager
def _on_a_card(recipe):
    """Yields the job, the model on its route, and the method. Without a GPU they are on the tests' stand-in."""
    if not HAS_GPU:
        from tests.gpu.stand_in import stand_in
    with nullcontext() if HAS_GPU else stand_in():
        job, model = _loaded(recipe)
        plan = job.provisional_plan
        with model.using(plan.route):
            yield job, model, build_method(job, model, plan, silently)[0]


def _trained(drops=False, **engine):
    """Each step's loss and gradient norm."""
    figures = []
    with _on_a_card(recipe_for("0.6B", chat_row, 6 if HAS_GPU else 2, engine=engine)) as (job, model, method):
        stepper = Stepper(model, method, job.recipe.train)
        optimizer = torch.optim.AdamW(model.trainable.values(), 1e-4, fused=True)
        for step in job.schedule:
            result = stepper.backward(step)
            optimizer.step()
            figures += [result.loss, result.grad_norm]
            if engine["cuda_graphs"] and not model.replay:
                raise RuntimeError(f"step {step.number} lost its graphs")
            if drops:
                model.replay.drop_graphs()
    return np.array(figures)


def _sampler_problem():
    """New tensors take the memory that dropped graphs have freed. The sampler's graphs must not write there."""
    requests = [Request(np.arange(20, 30 + number, dtype=np.int32), 2, (number,)) for number in range(4)]
    with _on_a_card(_recipe_of("grpo", "0.6B", engine={"cuda_graphs": True})) as (_, model, method):
        before = [each.log_probs for each in method.sampler(requests)]
        model.replay.drop_graphs()
        bait = [torch.ones(BAIT_BYTES, dtype=torch.uint8, device=model.device) for _ in range(BAIT_BLOCKS)]
        after = [each.log_probs for each in method.sampler(requests)]
        if not all((block == 1).all() for block in bait):
            return "writes to memory that is not its own"
    return None if after == before else "draws other tokens"


STAGES = {each.__name__: each for each in (methods, layers, backends, graphs, offload, gpu_mesh.mesh)}
STAGES |= {name: partial(command, name) for name in ("doctor", "canary")}
STAGES |= gpu_timings.STAGES

if __name__ == "__main__":
    for stage in sys.argv[1:]:
        is_ok, text = STAGES[stage]()
        print(f"\ngpu-check: {json.dumps({'ok': is_ok, 'text': text})}", flush=True)
        release()
