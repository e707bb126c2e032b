"""Saves an evaluation in its run's folder. It replaces only an earlier one of the same rows, models and settings."""

import json
import re
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.store.atomic import write_text
from ft.engine.store.cache import digest
from ft.engine.store.run import ANSWERS, EVALUATIONS, SUMMARY, StoredRun

_LONGEST_PART = 40


def save(
    run: StoredRun, rows: list[str], identity: object, summary: dict[str, Any], answers: list[Any], report: Report
) -> str | None:
    """`rows` are names for the data, the best first. `identity` tells this evaluation from others.

    Returns the path of the answers.
    """
    folder = run.path / EVALUATIONS
    key = digest(identity)
    name = _free_name(run, [_readable_name(each, summary) for each in rows], key)
    stored = {**summary, "key": key, "fingerprint": run.fingerprint}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / (name + ANSWERS), "".join(json.dumps(each, default=str) + "\n" for each in answers))
        write_text(folder / (name + SUMMARY), json.dumps(stored, indent=2) + "\n")
    except OSError as error:
        report(Notice(f"The answers are not saved, because {folder} cannot be written: {error.strerror}."))
        return None
    return str(folder / (name + ANSWERS))


def _readable_name(rows: str, summary: dict[str, Any]) -> str:
    parts = [
        rows,
        summary["checkpoint"] is not None and f"step-{summary['checkpoint']}",
        summary["system"] is not None and f"system-{digest(summary['system'])[:6]}",
        summary["exported"] and Path(summary["exported"]).stem,
        summary["against"] and f"against-{summary['against']}",
        summary["samples"] and f"{summary['samples']}-samples",
    ]
    # Cut as bytes, which is what file systems count.
    short = (part.encode(errors="replace")[:_LONGEST_PART].decode(errors="ignore") for part in parts if part)
    return re.sub(r'[\\/:*?"<>|\[\]\x00-\x1f]+', "_", "-".join(short)).lstrip(".")


def _free_name(run: StoredRun, names: list[str], key: str) -> str:
    keys = {each: summary.get("key") for each, summary in run.evaluations().items()}
    if own := next((each for each in keys if keys[each] == key), None):
        return own
    taken = set(map(str.casefold, keys))
    return next((name for name in names if name.casefold() not in taken), f"{names[0]}-{key[:8]}")
