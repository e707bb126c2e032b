"""Tokenizes one source's records to disk, and accounts for every row."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from ft.engine.core.events import Report, Working
from ft.engine.core.example import Example
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Row, RowFormat
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow
from ft.engine.data.records import MappedRecord, mapped_records
from ft.engine.data.render import LeftOut, Renderer, TooLong
from ft.engine.data.tokens import TokenWriter
from ft.engine.data.traits import Traits
from ft.engine.data.turns import MarkedText
from ft.errors import Problem, UserError
from ft.recipes.methods import PROMPTS
from ft.recipes.schema import Data

_SHOWN_PROBLEMS = 5
_MOST_REMARKS = 20
_MOST_MAPPINGS = 1000
_BATCH_CHARS = 1 << 18
_ATTACHMENT_CHARS = 1 << 14  # what an attachment counts as, because its row may hold its bytes
_PROGRESS_ROWS = 20_000
_PROGRESS_ROWS_WITH_MEDIA = 500


@dataclass
class SourceReport:
    """`read` = `skipped` + `left_out` + the rows that are trained. `cut` counts those of them that were truncated.

    A template may not write a turn after its own generation prompt. `rebuilt` counts the rows where ft put it there,
    and `off_prompt` those where it could not.
    """

    read: int = 0
    skipped: int = 0
    left_out: int = 0
    cut: int = 0
    rebuilt: int = 0
    off_prompt: int = 0
    mappings: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    uses_template: bool = False
    traits: dict[str, Any] = field(default_factory=dict)  # the fields of `Traits`


@dataclass(slots=True)
class _Pending:
    """A row on its way through the tokenizer."""

    number: int
    input_index: int
    place: int
    row: Row | BadRow
    texts: list[list[MarkedText]]
    columns: Columns | BadRow


@dataclass
class SourceBuilder:
    inputs: list[Input]
    data: Data
    format: RowFormat
    renderer: Renderer
    report: Report

    def __post_init__(self) -> None:
        self._found = SourceReport()
        self._traits = Traits()
        self._skips_bad_rows = self.data.bad_rows == "skip"
        self._remarks: dict[str, tuple[int, str]] = {}
        self._problems: dict[bool, list[Problem]] = {False: [], True: []}  # by whether they may be skipped
        self._refused = self._too_long = 0
        self._left_out: dict[str, tuple[int, str]] = {}
        self._first_off_prompt = ""

    def build(self, writer: TokenWriter) -> None:
        # The tokenizer frees the interpreter's lock, so the next batch is rendered while it works on this one.
        with ThreadPoolExecutor(1) as pool:
            waiting: tuple[list[_Pending], Future[list[Example]]] | None = None
            for batch in self._batches(writer):
                texts = [text for pending in batch for side in pending.texts for text in side]
                is_long = sum(len(each.text) for each in texts) > 4 * _BATCH_CHARS
                previous, waiting = waiting, None if is_long else (batch, pool.submit(self.renderer.encoder, texts))
                if previous:
                    self._write(writer, previous[0], previous[1].result())
                if is_long:  # on this thread, where a signal can end it
                    self._write(writer, batch, self.renderer.encoder(texts))
            if waiting:
                self._write(writer, waiting[0], waiting[1].result())
        self._conclude(writer.rows)
        writer.finish(asdict(self._found) | {"traits": vars(self._traits)})

    def _batches(self, writer: TokenWriter) -> Iterator[list[_Pending]]:
        batch: list[_Pending] = []
        size = 0
        for record in mapped_records(self.inputs, self.data, self.format.method, self._note):
            batch.append(pending := self._render(record, writer))
            size += 64 + sum(len(x.text) + _ATTACHMENT_CHARS * len(x.entries) for side in pending.texts for x in side)
            if size > _BATCH_CHARS or (isinstance(pending.row, Row) and not pending.texts[0]):
                yield batch
                batch, size = [], 0
        yield batch

    def _render(self, record: MappedRecord, writer: TokenWriter) -> _Pending:
        found = self._found
        pending = _Pending(found.read, record.input_index, record.place, BadRow(""), [], record.columns)
        found.read += 1
        if found.read % (_PROGRESS_ROWS_WITH_MEDIA if self.renderer.encoder.media else _PROGRESS_ROWS) == 0:
            self.report(Working(f"Reading {self.inputs[record.input_index].name}: {found.read:,} rows"))
        if isinstance(record.columns, BadRow):
            pending.row = record.columns
            return pending
        mapping = str(record.columns)
        mapping = mapping if mapping in found.mappings or len(found.mappings) < _MOST_MAPPINGS else "other columns"
        found.mappings[mapping] = found.mappings.get(mapping, 0) + 1
        try:
            row = self.format.read(record.fields, record.columns, self.inputs[record.input_index].folder)
            for attachment in row.attachments:
                writer.attachments.depends_on(attachment)
            for remark in self.renderer.encoder.control.remarks(row.samples):
                row.reading.remark(remark)
            pending.row, pending.texts = row, [self.renderer.texts(sample) for sample in row.samples]
        except BadRow as problem:
            pending.row = problem.with_traceback(None)
            return pending
        found.uses_template |= row.is_chat
        if self.format.system and not row.has_prompt:
            self._note("`data.system` is not added to plain text or tokenized rows, which have no prompt.")
        for remark in row.reading.remarks:
            is_listed = remark in self._remarks or len(self._remarks) < _MOST_REMARKS
            self._count(self._remarks, remark if is_listed else "there is more of that kind", pending)
        return pending

    def _count(self, counts: dict[str, tuple[int, str]], reason: str, pending: _Pending) -> None:
        count, first = counts.get(reason) or (0, self._where(pending))
        counts[reason] = (count + 1, first)

    def _write(self, writer: TokenWriter, batch: list[_Pending], encoded: list[Example]) -> None:
        examples = iter(encoded)
        for pending in batch:
            if isinstance(row := pending.row, BadRow):
                self._refuse(pending, row)
                continue
            tokens = [list(islice(examples, len(side))) for side in pending.texts]
            try:
                sides = list(map(self.renderer.examples, row.samples, tokens))
                rows, was_cut = self.renderer.fit(row, sides, only_prompt=self.format.rows is PROMPTS)
            except BadRow as problem:
                self._refuse(pending, problem)
            except LeftOut as reason:
                self._count(self._left_out, str(reason), pending)
            else:
                self._found.cut += was_cut
                assert isinstance(pending.columns, Columns)
                self._traits.add(row, pending.columns, pending.number)
                self._count_departures(pending)
                for each in rows:
                    writer.add(
                        each, number=pending.number, input_index=pending.input_index, place=pending.place, row=row
                    )

    def _count_departures(self, pending: _Pending) -> None:
        texts = [text for side in pending.texts for text in side]
        self._found.rebuilt += any(text.is_rebuilt for text in texts)
        if any(text.is_off_prompt for text in texts):
            self._found.off_prompt += 1
            self._first_off_prompt = self._first_off_prompt or self._where(pending)

    def _refuse(self, pending: _Pending, problem: BadRow) -> None:
        skips = self._skips_bad_rows and not isinstance(problem, TooLong)
        self._found.skipped += skips
        self._refused += not skips
        self._too_long += isinstance(problem, TooLong)
        if len(shown := self._problems[skips]) < _SHOWN_PROBLEMS:
            is_new_fix = all(earlier.fix != problem.fix for earlier in shown)
            shown.append(Problem(self._where(pending), problem.cause, problem.fix if is_new_fix else ""))

    def _refusal(self) -> UserError:
        read, skipped = self._found.read, not self._refused
        count, shown = self._refused or self._found.skipped, self._problems[skipped]
        more = f" ({count - len(shown):,} more than are shown)" if count > len(shown) else ""
        skipping_helps = self._too_long < count < read and not self._skips_bad_rows
        fix = "fix them, or set `data.bad_rows: skip` to train without them" if skipping_helps else ""
        total = Problem(self.inputs[0].source.path, f"{count:,} of {read:,} rows cannot be used{more}", fix)
        return UserError.of([*shown, total])

    def _conclude(self, rows: int) -> None:
        found, path = self._found, self.inputs[0].source.path
        if self._refused or (found.skipped and not rows):
            raise self._refusal()
        reasons = [
            f"{count:,} of {found.read:,} rows were left out because {reason} (first: {first})."
            for reason, (count, first) in self._left_out.items()
        ]
        if not rows:
            fix = "raise `data.max_length`, or fix the rows" if reasons else "check that the file is the right one"
            raise UserError(path, " ".join(["there is no row to train on.", *reasons]), fix)
        found.left_out = sum(count for count, _ in self._left_out.values())
        found.notes += reasons
        if found.skipped:
            examples = "".join(f"\n  {each.where}: {each.cause}" for each in self._problems[True])
            self._note(f"{path}: skipped {found.skipped:,} bad rows of {found.read:,}, such as:{examples}")
        if found.cut:
            limit = self.renderer.max_length
            self._note(f"{path}: {found.cut:,} of {found.read:,} rows were truncated to {limit:,} tokens.")
        if found.rebuilt:
            self._note(
                f"{path}: in {found.rebuilt:,} of {found.read:,} rows the chat template does not write a turn after "
                "its own generation prompt. ft puts it there, so that it is trained as the model meets it in use."
            )
        if found.off_prompt:
            count, first = found.off_prompt, self._first_off_prompt
            self._note(
                f"{path}: in {count:,} of {found.read:,} rows an answer does not follow the chat template's generation "
                f"prompt, so the model is trained on another prompt than it gets in use (first: {first}). If the rows "
                "hold reasoning, turn it on in `model.template_args`; most templates take `enable_thinking: true`."
            )
        for remark, (count, first) in self._remarks.items():
            self._note(f"In {count:,} of {found.read:,} rows {remark} (first: {first}).")

    def _where(self, pending: _Pending) -> str:
        return self.inputs[pending.input_index].where(pending.place)

    def _note(self, text: str) -> None:
        if text not in self._found.notes:
            self._found.notes.append(text)
