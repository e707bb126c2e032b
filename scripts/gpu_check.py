"""`make gpu-check`: all that needs a GPU, offline, on random weights, as one report.

A stage that fails, crashes or runs out of time is reported, and the others go on. The report is written after each, so
a check that is cut short leaves what it found. Without a GPU the stages run on tiny shapes, which shows that the
script works and nothing about speed.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
MARK = "gpu-check: "
TEST_SECONDS = 300
HAS_GPU = torch.cuda.is_available()
ROOM_FOR_ALL_CHECKS = 40e9  # bytes of the card's memory
WRITING = threading.Lock()
PATIENCE = 1 if HAS_GPU else 3  # in CI a few slow cores have other work too
# The most seconds that each may take. On a large card the checks run side by side. Timings always run alone.
CHECKS = {"doctor": 90, "canary": 400, "backends": 300, "methods": 200, "layers": 200, "graphs": 200}
CHECKS |= {"offload": 400}
TIMINGS = {"race": 270, "0.6B": 500, "chat": 400, "kernels": 120, "1.7B": 500, "8B": 550}
TIMINGS |= {"generate": 200, "sweep": 300, "hybrid": 550, "experts": 550, "mesh": 600}
QUICK = ("methods", "layers", "graphs", "race")  # their limits end it within eight minutes
# Without one, they would repeat another stage or a test.
NEED_A_GPU = ("canary", "layers", "offload", "mesh", "0.6B", "1.7B", "8B", "hybrid", "experts")
KERNEL_TESTS = ["tests/kernels", "--ignore", "tests/kernels/test_compile.py"]
EQUALITY_TESTS = ["tests/engine/attention", "tests/engine/test_equality.py", "tests/engine/model/test_joined.py"]
EQUALITY_TESTS += ["tests/engine/recurrence", "tests/engine/test_modern_families.py"]
GRAPH_TESTS = ["tests/engine/test_graphs.py", "tests/engine/model/test_replay.py", "tests/engine/generation"]
WITHOUT_EXTRAS = ["-p", "tests.without_extras", "-p", "no:hypothesispytest", "-p", "no:xdist"]


def start(command, **variables):
    environment = {**os.environ, **variables, "HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    return psutil.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=environment, **options)


def end(process):
    if process.poll() is None:
        for each in [*process.children(recursive=True), process]:
            each.kill()
    process.wait()


def run_tests(name, arguments, results):
    started, process = time.monotonic(), start(["-m", "pytest", "--quiet", "--tb=short", "-rfEs", *arguments])
    try:
        output = process.communicate(timeout=PATIENCE * TEST_SECONDS)[0]
    except subprocess.TimeoutExpired:
        end(process)
        output = f"{process.communicate()[0]}\nRan out of time."
    results[name] = {"ok": process.returncode == 0, "seconds": time.monotonic() - started, "text": output[-6000:]}


def run_stages(limits, folder, results, out):
    """They share a process, to save its imports. A failure may poison it, so then the rest get a new one."""
    while left := [name for name in limits if name not in results]:
        process = start(["-m", "scripts.gpu_stages", *left], TMPDIR=folder)
        lines = queue.Queue()
        threading.Thread(target=pump, args=(process.stdout, lines), daemon=True).start()
        for name in left:
            started = time.monotonic()
            result = read_stage(lines, started + PATIENCE * limits[name])
            with WRITING:
                results[name] = result | {"seconds": time.monotonic() - started}
                out.write_text(report(dict(results)), encoding="utf-8")
            print(f"{name}: {'passed' if results[name]['ok'] else 'FAILED'}", flush=True)
            if not results[name]["ok"]:
                break
        end(process)


def pump(stream, lines):
    for line in stream:
        lines.put(line)
    lines.put(None)


def read_stage(lines, deadline):
    printed = []
    try:
        while (line := lines.get(timeout=max(0, deadline - time.monotonic()))) is not None:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
            printed.append(line)
    except queue.Empty:
        printed.append("Ran out of time.")
    return {"ok": False, "text": "".join(printed)[-6000:]}


def report(results):
    rows = [
        f"| {name} | {'passed' if each['ok'] else '**FAILED**'} | {each['seconds']:.0f} |"
        for name, each in results.items()
    ]
    details = [f"## {name}\n\n````\n{each['text'].strip()}\n````\n" for name, each in results.items()]
    return "\n".join(["# GPU check\n", "| stage | result | seconds |", "| --- | --- | --- |", *rows, "", *details])


def stages_named(names):
    """Without a name, all of them. `race` is then left to `0.6B`, which has it and more."""
    if not names:
        return {"tests", *CHECKS, *TIMINGS} - {"race", *(() if HAS_GPU else NEED_A_GPU)}
    quick = {name for name in QUICK if HAS_GPU or name not in NEED_A_GPU}
    return {stage for name in names for stage in (quick if name == "quick" else [name])}


def test_suites():
    marked = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in file.read_bytes()]
    suites = {"GPU tests, and NCCL with several GPUs": [*WITHOUT_EXTRAS, *marked, "-m", "gpu"]}
    if HAS_GPU:  # else `make test` has run these, in the interpreter and on the stand-in
        workers = ["--numprocesses", "4"] if find_spec("xdist") else []
        suites["kernel tests"] = [*workers, *KERNEL_TESTS, "-k", "triton or packed"]
        suites["attention and equality tests"] = [*workers, *EQUALITY_TESTS, "-k", "triton or split"]
        suites["graph tests"] = [*GRAPH_TESTS, "-m", "not gpu", "-k", "graphs or replay"]
    return suites


def run(wanted, out):
    results = {}
    checks = {name: limit for name, limit in CHECKS.items() if name in wanted}
    timings = {name: limit for name, limit in TIMINGS.items() if name in wanted}
    with tempfile.TemporaryDirectory(prefix="ft-gpu-check-") as folder:
        jobs = [partial(run_tests, *suite, results) for suite in test_suites().items() if "tests" in wanted]
        if HAS_GPU:  # most of a check's time goes to compiling, on one core
            is_roomy = torch.cuda.get_device_properties(0).total_memory >= ROOM_FOR_ALL_CHECKS
            groups = [{name: limit} for name, limit in checks.items()] if is_roomy else [checks]
        else:
            groups = [checks | timings]
        jobs += [partial(run_stages, group, folder, results, out) for group in groups]
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            list(pool.map(lambda job: job(), jobs))
        run_stages(timings, folder, results, out)
    return results


def main():
    names = ["quick", "tests", *CHECKS, *TIMINGS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "."), "gpu-check.md"))
    parser.add_argument("stages", nargs="*", help=f"Of: {', '.join(names)}. Without any, all run.")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)}")
    if not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    results = run(stages_named(arguments.stages), arguments.out)
    arguments.out.write_text(report(results), encoding="utf-8")
    print(report(results), f"The report is in {arguments.out}", sep="\n")
    return 0 if all(each["ok"] for each in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
