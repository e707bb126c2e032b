"""The run folder: recipe.yaml, run.json, metrics.jsonl, checkpoints/ and model/."""

import json
import math
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import filelock

from ft.engine.core.events import GRPO_FIGURES, Evaluated, Stepped, Summary
from ft.engine.store import atomic, given_rows
from ft.engine.store.checkpoint import STATE, Checkpoints
from ft.engine.store.checksums import CHECKSUMS, listed_files, write_checksums
from ft.engine.store.record import is_metrics_line, is_record
from ft.engine.store.spec import SplitBy
from ft.errors import UserError

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1
OVERWRITE_OR_MOVE = "add `--overwrite` to replace the run, or `output=FOLDER` to keep it"
REPORT, _REPORT_SIGNATURE = "report.html", b'<meta name="generator" content="ft report">'
SWEEP = "sweep.json"
PROMPTS = "prompts.npz"
_ROW_FIGURES = "eval_rows.jsonl"
_LOGS = ("metrics.jsonl", _ROW_FIGURES, "samples.jsonl")
# Only some runs have these, and run.json lists them as `more_files`. Otherwise a file of that name is the user's.
EPISODES = "episodes.jsonl"  # a log too, but too large to hold in memory
GENERAL_TEXT = "general_text.jsonl"
_OWN = ("model", *_LOGS, PROMPTS, "recipe.yaml", "run.json")
# What is taken for ft's own in a model/ whose checksums.json cannot be read.
_USUAL_MODEL_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "chat_template.jinja"),
    *("additional_chat_templates/*.jinja", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", CHECKSUMS),
)
_MADE_FROM_THE_RUN = (("tensorboard", "events.out.tfevents.*"), ("eval", "*.summary.json"), ("eval", "*.answers.jsonl"))


class Pause(NamedTuple):
    """After this step, a sweep's trial evaluates every `stride`th held-out row, saves and stops."""

    step: int
    stride: int = 1


class StartFlags(NamedTuple):
    """What the user allows to happen to a run that the folder already holds, and what a sweep asks of its trial."""

    overwrite: bool = False
    accept_changes: bool = False
    pause: Pause | None = None
    split_by: SplitBy = "prompt"
    scored: "np.ndarray | None" = None  # digests of the prompts in `data.eval` that no trial is trained on


def is_report(path: Path) -> bool:
    """Whether `ft report` wrote this file."""
    with suppress(OSError), path.open("rb") as file:
        return _REPORT_SIGNATURE in file.read(1024)
    return False


def _fields_of(line: bytes) -> dict[str, Any] | None:
    """None unless it is a whole line of a log."""
    try:
        fields = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return fields if isinstance(fields, dict) and isinstance(fields.get("step"), int) else None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.checkpoints = Checkpoints(path)

    def record(self) -> dict[str, Any] | None:
        """The content of run.json, or None if this is not a run folder."""
        try:
            record = json.loads((self.path / "run.json").read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None
        is_ours = isinstance(record, dict) and {"format", "status", "plan"} <= record.keys()
        if is_ours and record["format"] != FORMAT:
            raise UserError(str(self.path), f"this run has format {record['format']}, from a newer ft", "upgrade ft")
        return record if is_record(record) else None

    def has_lost_its_record(self) -> bool:
        """Whether this is a run folder whose run.json is damaged or gone."""
        has_our_files = all((self.path / name).is_file() for name in ("recipe.yaml", "metrics.jsonl"))
        has_more = (self.path / "run.json").exists() or any((each.path / STATE).exists() for each in self.checkpoints)
        return has_our_files and has_more and self.record() is None

    def refuse_lost_record(self) -> None:
        if self.has_lost_its_record():
            fix = "run its recipe again, which restores it from the newest checkpoint"
            if not self._spare_record():
                fix = f"restore it from a backup; or add `--overwrite` to train anew. {self.model} loads without it"
            raise UserError(str(self.path / "run.json"), "this file is damaged or missing", fix)

    def restore_record(self) -> bool:
        """Writes a lost run.json again from the copy in a checkpoint. Returns whether it did."""
        if not (record := self.has_lost_its_record() and self._spare_record()):
            return False
        with self.locked():
            self._write({**record, "status": "stopped"})
        return True

    def metrics(self) -> list[dict[str, Any]]:
        return [fields for _, fields in self._lines("metrics.jsonl") if is_metrics_line(fields)]

    def summary(self) -> Summary:
        record = self.record() or {}
        shipped = (record.get("model_step") or record["steps"]) if record["status"] == "finished" else None
        lines = [line for line in self.metrics() if not shipped or line["step"] <= shipped]
        last = {name: value for line in lines for name, value in line.items()}
        figures = {
            name: last.get(name) for name in ("loss", "eval_loss", "eval_accuracy", "eval_reward", *GRPO_FIGURES)
        }
        outcome = {"model_step": shipped, "has_helped": record.get("has_helped")}
        return Summary(self.path, record["status"], record["steps"], **figures, **outcome)

    def row_figures(self, steps: Container[int]) -> dict[int, list[float | None]]:
        """The figure of each held-out row, for those of these steps that were evaluated."""
        return {fields["step"]: fields["rows"] for _, fields in self._lines(_ROW_FIGURES) if fields["step"] in steps}

    def check_usable(self, *, overwrite: bool = False) -> None:
        """Refuse, before any slow work, a folder in which training would destroy something, or that is in use."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(str(self.path), "`output` is a file, not a folder", "choose another `output`")
        if (self.path / SWEEP).exists():
            raise UserError(str(self.path), "this folder holds a sweep", "choose another `output`")
        if self.has_lost_its_record():
            if not overwrite:
                self.refuse_lost_record()
        elif (record := self.record()) is None:
            taken = [name for name in _OWN if (self.path / name).exists()]
            if taken := taken + [f"checkpoints/{each.path.name}" for each in self.checkpoints]:
                cause = f"this is not an ft run folder, and the run would replace its {', '.join(taken)}"
                raise UserError(str(self.path), cause, "choose another `output`")
        elif record["status"] == "running":
            with self.locked():
                pass

    def refuse_to_replace(self, more_files: list[str]) -> None:
        """Refuses a file of one of these names that no run in this folder wrote."""
        for name in more_files:
            if (self.path / name).exists() and name not in self._more_files():
                cause = "the run would write this file, and ft does not know it for its own"
                raise UserError(str(self.path / name), cause, "move it, or choose another `output`")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other runs out. The system frees the lock when its process dies."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            fix = "wait for it, or choose another `output`"
            raise UserError(str(self.path), "another run is training in this folder", fix) from None
        except OSError as error:
            fix = "choose another `output`"
            raise UserError(str(self.path), f"cannot write the run folder: {error.strerror}", fix) from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, recipe_text: str, record: dict[str, Any], step: int) -> None:
        """Take the folder back to the end of `step`, or with 0 to an empty run. Files that ft did not write stay.

        run.json goes first: it names the run, so a kill on the way cannot pass an older run's checkpoints off as ours.
        """
        was_a_run = self.record() is not None or self.has_lost_its_record()
        earlier_files = self._more_files()
        self._write({**record, "format": FORMAT, "status": "running", "steps": step, "output": str(self.path)})
        atomic.write_text(self.path / "recipe.yaml", recipe_text)
        given_rows.remove_unused(self.path, given_rows.files(self.path))
        atomic.recover(self.model)
        self.checkpoints.keep_only(range(step + 1))
        for name in _LOGS:
            kept = "".join(text for text, fields in self._lines(name) if step and fields["step"] <= step)
            if kept or name == "metrics.jsonl":
                atomic.write_text(self.path / name, kept)
            else:
                (self.path / name).unlink(missing_ok=True)
        if not step:
            self._remove_results(was_a_run, earlier_files)
        elif EPISODES in earlier_files:
            self._cut_episodes(step)

    def remove(self) -> None:
        """Removes the run, and the folder unless it holds files that ft did not write."""
        with self.locked():
            self.checkpoints.keep_only(())
            self._remove_results(was_a_run=True, more_files=self._more_files())
        atomic.remove_files(self.path, [*(name for name in _OWN if name != "model"), ".lock"])

    def update(self, **fields: Any) -> None:
        self._write({**(self.record() or {}), **fields})

    def append(self, line: Stepped | Evaluated) -> None:
        self._append("metrics.jsonl", line.as_json())

    def append_row_figures(self, step: int, figures: list[float]) -> None:
        self._append(_ROW_FIGURES, {"step": step, "rows": [None if math.isnan(x) else round(x, 5) for x in figures]})

    def append_sample(self, sample: dict[str, Any]) -> None:
        self._append("samples.jsonl", sample)

    def append_episodes(self, episodes: list[dict[str, Any]]) -> None:
        self._append(EPISODES, *episodes)

    def episodes(self) -> Iterator[dict[str, Any]]:
        if EPISODES in self._more_files():
            yield from (fields for _, fields in self._lines(EPISODES))

    def general_text(self) -> list[dict[str, Any]]:
        """The rows of `train.retain`, or none if they cannot be read."""
        try:
            return list(map(json.loads, (self.path / GENERAL_TEXT).read_bytes().splitlines()))
        except (OSError, ValueError):
            return []

    def write_general_text(self, rows: list[dict[str, Any]]) -> None:
        atomic.write_text(self.path / GENERAL_TEXT, "".join(json.dumps(row) + "\n" for row in rows))

    def sync_logs(self) -> None:
        """Flushes the logs. Call it before a checkpoint, so that none of its steps can be missing from them."""
        for name in (*_LOGS, EPISODES):
            if (self.path / name).exists():
                atomic.sync(self.path / name)

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        with atomic.new_folder(self.model, self._model_files()) as folder:
            yield folder
            write_checksums(folder)

    def end(self, status: str, **fields: Any) -> None:
        self.update(status=status, steps=max((line["step"] for line in self.metrics()), default=0), **fields)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the error that says so
                self.end("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if path.exists())).free

    def _more_files(self) -> list[str]:
        record = self.record() or self._spare_record() or {}
        return [name for name in (EPISODES, GENERAL_TEXT) if name in record.get("more_files", ())]

    def _cut_episodes(self, step: int) -> None:
        """Removes all that follows the last whole line of `step`."""
        path = self.path / EPISODES
        end = 0
        if path.exists():
            with path.open("rb") as file:
                for text in file:
                    if (fields := _fields_of(text)) and fields["step"] <= step:
                        end = file.tell()
        if end:
            os.truncate(path, end)
        else:
            path.unlink(missing_ok=True)

    def _spare_record(self) -> dict[str, Any] | None:
        copies = (each.state().get("record") for each in self.checkpoints if not each.damage())
        return next(filter(is_record, copies), None)

    def _remove_results(self, was_a_run: bool, more_files: list[str]) -> None:
        for name in more_files:
            (self.path / name).unlink(missing_ok=True)
        if self.model.is_symlink():
            self.model.unlink()
        atomic.remove_files(self.model, self._model_files())
        for name, pattern in _MADE_FROM_THE_RUN if was_a_run else ():
            if files := [file.name for file in (self.path / name).glob(pattern)]:
                atomic.remove_files(self.path / name, files)
        if was_a_run and is_report(self.path / REPORT):
            (self.path / REPORT).unlink()

    def _model_files(self) -> list[str]:
        found = (file for pattern in _USUAL_MODEL_FILES for file in self.model.glob(pattern))
        return listed_files(self.model) or [file.relative_to(self.model).as_posix() for file in found]

    def _lines(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each line of a log with its fields. A line that a kill or a full disk cut short is left out."""
        if not (path := self.path / name).exists():
            return
        with path.open(encoding="utf-8", errors="replace") as file:
            yield from ((text, fields) for text in file if (fields := _fields_of(text.encode())))

    def _append(self, name: str, *lines: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(fields, default=str) + "\n" for fields in lines))

    def _write(self, record: dict[str, Any]) -> None:
        atomic.write_text(self.path / "run.json", json.dumps(record, indent=2) + "\n")
