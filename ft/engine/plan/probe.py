"""Tries kernels with tiny real calls, and times attention. Both run in a child process, because CUDA is unusable
after a fault. Where the card admits only one process, they run in this one."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ft.backends.attention import TRITON_PROBE, AttentionNeeds
from ft.backends.hardware import Hardware
from ft.engine.store import cache
from ft.errors import brief

if TYPE_CHECKING:  # `ft doctor` imports this file, and must not import torch
    from ft.engine.plan.attention import Timings

_PROBE_SECONDS = 300
_TIMING_SECONDS = 900
_RETRY_TIMING_AFTER_SECONDS = 24 * 3600
_ANSWER_MARK = "ft-probe: "
_CARD_IS_TAKEN = "busy or unavailable"  # in exclusive-process mode, CUDA says so to every process but the first
# A plan that takes Triton's attention asks about these next, so they share its child process.
_ASKED_WITH_TRITON = ("triton", "varlen")
_Answer = dict[str, Any]  # has a `result` or a `problem`


class ChildProbe:
    """Probes each thing once. A pass is remembered for this card and these library versions."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._problems: dict[tuple[str, str], str | None] = {}

    def __call__(self, name: str, dtype: str) -> str | None:
        if (name, dtype) not in self._problems and not cache.recall(*self._probe_key(name, dtype)):
            names = [name, *_ASKED_WITH_TRITON] if name.startswith(TRITON_PROBE) else [name]
            calls = [[each, dtype, self.hardware.device] for each in names]
            answers = _ask("probe", calls, _PROBE_SECONDS, "a test call")
            for each, answer in zip(names, answers, strict=False):
                if "problem" not in answer:
                    cache.remember(True, *self._probe_key(each, dtype))
            self._problems[name, dtype] = answers[0].get("problem")
        return self._problems.get((name, dtype))

    def for_use(self, name: str, dtype: str) -> str | None:
        """Probes for a process that will use the kernels. It compiles the C ones anyway, so that is their probe."""
        from ft.kernels.c.library import compile_problem

        return compile_problem() if name == "c" else self(name, dtype)

    def autotune(self, alternatives: tuple[str, ...], needs: AttentionNeeds, may_time: bool = True) -> "Timings | str":
        """The timings of each shape of heads, or why there are none. Without `may_time`, only cached ones are given."""
        from ft.engine.plan.attention import timings_of_each

        keys = {
            shape: ("timings", alternatives, replace(shape, layers=1), self.hardware.name) for shape in needs.shapes
        }
        answers = {shape: _unless_expired(cache.recall(*key)) for shape, key in keys.items()}
        missing = [shape for shape, answer in answers.items() if not answer]
        if missing and not may_time:
            return "this run is too short to repay timing others"
        if missing and not any("problem" in answer for answer in answers.values()):
            calls = [[alternatives, asdict(shape), self.hardware.device] for shape in missing]
            for shape, answer in zip(missing, _ask("timings", calls, _TIMING_SECONDS, "a timing"), strict=False):
                answers[shape] = answer
                cache.remember(answer | {"time": time.time()}, *keys[shape])
        if problem := next((answer["problem"] for answer in answers.values() if "problem" in answer), None):
            return f"the search for others {problem}"
        return timings_of_each({shape: answer["result"] for shape, answer in answers.items()})

    def _probe_key(self, name: str, dtype: str) -> tuple[object, ...]:
        return "probe", name, dtype, self.hardware.name, self.hardware.triton_interpreter


def _unless_expired(answer: _Answer | None) -> _Answer:
    """A failed timing is remembered, so that not every start waits for it. Its cause may pass, so only for a day."""
    if not answer or ("problem" in answer and time.time() - answer["time"] > _RETRY_TIMING_AFTER_SECONDS):
        return {}
    return answer


def _ask(task: str, calls: list[Any], seconds: int, what: str) -> list[_Answer]:
    """Makes the calls in one child process. The answers end with the first that has a problem."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([task, calls, what])]
    try:
        child = subprocess.run(command, capture_output=True, timeout=seconds)
        output = child.stdout
        last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = f"crashed in {what} ({': '.join([f'exit status {child.returncode}', *last_words])[:300]})"
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
        ending = f"did not finish {what} in {seconds} s"
    lines = output.decode(errors="replace").splitlines()
    answers = [json.loads(line.removeprefix(_ANSWER_MARK)) for line in lines if line.startswith(_ANSWER_MARK)]
    if answers and _CARD_IS_TAKEN in answers[0].get("problem", ""):
        return list(_answers(task, calls, what))
    is_complete = len(answers) == len(calls) or any("problem" in answer for answer in answers)
    return answers if is_complete else [*answers, {"problem": ending}]


def _answers(task: str, calls: list[Any], what: str) -> Iterator[_Answer]:
    function: Callable[..., Any] = try_call if task == "probe" else _time_attention
    try:
        for arguments in calls:
            yield {"result": function(*arguments)}
    except Exception as error:
        yield {"problem": f"failed {what} ({brief(error)})"}


def _time_attention(alternatives: list[str], needs: dict[str, Any], device: str) -> "Timings":
    from ft.engine.plan.autotune import autotune

    return autotune(alternatives, AttentionNeeds(**needs), device)


def try_call(name: str, dtype_name: str, device: str) -> None:
    """Runs forward and backward in this process, and raises if that fails.

    `name` may end in a shape of heads, as `AttentionNeeds.probe_name` writes it.
    """
    import torch

    from ft.engine.attention.segments import SegmentAttention
    from ft.engine.core.batch import Segments
    from ft.kernels.rms_norm import Norm, rms_norm

    name, *shape = name.split(":")
    size, value_size = map(int, shape[:2] or (64, 64))
    options: dict[str, Any] = {"dtype": getattr(torch, dtype_name), "device": device, "requires_grad": True}
    query, key, value = (torch.randn(24, *heads, **options) for heads in ((4, size), (2, size), (2, value_size)))
    sinks = torch.randn(4, **options) if "sinks" in shape else None
    if name == "triton":
        output = rms_norm(query, Norm(torch.ones(64, **options), 1e-6), "triton")
    else:
        attention = SegmentAttention("triton" if name == TRITON_PROBE else name, Segments((8, 9, 7), (-1, 0, 0)))
        output = attention(query, key, value, size**-0.5, None, None, sinks)
    (gradient,) = torch.autograd.grad(output.float().square().sum(), query)
    if not gradient.isfinite().all():  # reading it also waits for a late error of CUDA's
        raise FloatingPointError("its gradient is not finite")


if __name__ == "__main__":
    for each in _answers(*json.loads(sys.argv[1])):
        print(f"\n{_ANSWER_MARK}{json.dumps(each)}", flush=True)
