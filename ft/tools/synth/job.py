"""The whole job: ask the passages in rounds until there are enough rows, and write those."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ft.engine.core.events import Counted, Notice, Report
from ft.engine.data.model_written import SYNTH_COLUMNS
from ft.engine.data.read.inputs import GivenInput
from ft.engine.data.read.memory import write_rows
from ft.engine.store.cache import digest
from ft.errors import RunError
from ft.recipes.schema import Source
from ft.tools.options import SynthOptions
from ft.tools.remote.replies import ReplyLog, kept_replies
from ft.tools.synth.coverage import Coverage
from ft.tools.synth.pairs import read_pair
from ft.tools.synth.passages import Passage
from ft.tools.synth.writers import Writer
from ft.tools.table.delimited import defused
from ft.tools.table.output import write_table, writing
from ft.tools.table.read import read_table

_DROPPED = {
    "repeated": "repeated a question",
    "unsupported": "had an answer that their passage does not support",
    "unreadable": "were cut off or unreadable",
    "failed": "failed",
}


@dataclass(frozen=True)
class Synthesized:
    rows: int
    wanted: int
    passages: int
    covered: int  # passages that have a row
    dropped: Counter[str]

    @property
    def dropped_text(self) -> str:
        counts = ", ".join(f"{self.dropped[reason]:,} {text}" for reason, text in _DROPPED.items())
        return f"Dropped {self.dropped.total():,} replies: {counts}."


def synthesize(
    passages: list[Passage], writer: Writer, out: Path, options: SynthOptions, report: Report
) -> Synthesized:
    coverage = Coverage(passages, options.rows)
    with writing(out), kept_replies(out) as log:
        if len(log):
            report(Notice(f"Going on with the {len(log):,} replies of an earlier start, where they still apply."))
        while _ask_round(coverage, writer, options, log, report):
            pass
        covered = sum(bool(each.kept) for each in coverage.yields)
        made = Synthesized(coverage.kept, coverage.wanted, len(passages), covered, coverage.dropped)
        if not made.rows:
            raise RunError(f"The model wrote no row that can be used. {made.dropped_text} Try a larger model.")
        _write(coverage, out)
        log.is_needed_again = made.rows < made.wanted and bool(made.dropped["failed"])
    return made


def _ask_round(coverage: Coverage, writer: Writer, options: SynthOptions, log: ReplyLog, report: Report) -> bool:
    """Replies are judged in the passages' order, so going on after a stop gives the same rows."""
    settings = writer.identity, options.model_dump(include={"max_new_tokens", "temperature", "seed"})
    asked = {digest(settings, each.prompt, each.attempts): each for each in coverage.next_round()}
    done = coverage.kept

    def receive(key: str, reply: str) -> None:
        nonlocal done
        log[key] = reply
        done += 1
        report(Counted("Writing rows", min(done, coverage.wanted), coverage.wanted))

    if new := {key: each.prompt for key, each in asked.items() if key not in log}:
        done += len(asked) - len(new)
        writer.write(new, receive, is_resumed=len(log) > 0)
    for key, each in asked.items():
        if key in log and (pair := read_pair(log[key])):
            coverage.add(each, pair)
        else:
            coverage.drop(each, "unreadable" if key in log else "failed")
    return bool(asked)


def _write(coverage: Coverage, out: Path) -> None:
    as_cell = defused if out.suffix.lower() in (".csv", ".tsv") else str
    values = [
        (pair.question, pair.answer, each.passage.source, each.passage.text)
        for each in coverage.yields
        for pair in each.kept
    ]
    rows = [dict(zip(SYNTH_COLUMNS, map(as_cell, each), strict=True)) for each in values]
    with tempfile.TemporaryDirectory(prefix="ft-rows-") as scratch:
        path = str(write_rows(rows, "data", Path(scratch)))
        with read_table([GivenInput(path, "json", Source(path=path))], frozenset(), lambda text: None, out) as table:
            write_table(table, out, {}, [()] * len(rows))
