"""Tokenizes one source's records to disk, and accounts for every row."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import islice, repeat
from typing import Any

from ft.engine.core.events import Report, Working
from ft.engine.core.example import Example
from ft.engine.data.columns import Columns
from ft.engine.data.digests import Digester
from ft.engine.data.formats import Chat, Document, Row, RowFormat
from ft.engine.data.limits import LeftOut, Limits, Sides, TooLong
from ft.engine.data.marked_rows import TRAIN_THEM, column_mark
from ft.engine.data.model_written import is_unanswered
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow
from ft.engine.data.records import MappedRecord, mapped_records
from ft.engine.data.render import LAST_TOKEN
from ft.engine.data.round_trip import check_round_trip
from ft.engine.data.row_weights import RowWeights
from ft.engine.data.schema.answers import hold_against
from ft.engine.data.schema.checked import Checker
from ft.engine.data.tokens import TokenWriter
from ft.engine.data.traits import Traits
from ft.engine.data.turns import MarkedText, ThinkingIsOff
from ft.errors import Problem, UserError
from ft.recipes.methods import PAIRS, PROMPTS
from ft.recipes.schema import Data
from ft.recipes.split import Split

_SHOWN_PROBLEMS = 5
_MOST_REMARKS = 20
_MOST_MAPPINGS = 1000
_CHECKED_OF_A_KIND = 16
_BATCH_CHARS = 1 << 18
_ATTACHMENT_CHARS = 1 << 14  # what an attachment counts as, because its row may hold its bytes
_PROGRESS_ROWS = 20_000
_PROGRESS_ROWS_WITH_MEDIA = 500


@dataclass
class SourceReport:
    """`read` = `skipped` + `left_out` + the rows that are trained. `cut` counts those of them that were truncated.

    A template may not write a turn after its own generation prompt. `rebuilt` counts the rows where ft put it there.
    """

    read: int = 0
    skipped: int = 0
    left_out: int = 0
    cut: int = 0
    rebuilt: int = 0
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
    limits: Limits
    digester: Digester
    report: Report
    checker: Checker | None = None  # of the user's own schema

    def __post_init__(self) -> None:
        self.renderer = self.limits.renderer
        self._train_on = self.data.train_on if self.format.method.writes_text else LAST_TOKEN
        self._found = SourceReport()
        self._traits = Traits()
        self._skips_bad_rows = self.data.bad_rows == "skip"
        self._remarks: dict[str, tuple[int, str]] = {}
        self._problems: dict[bool, list[Problem]] = {False: [], True: []}  # by whether they may be skipped
        self._refused = self._unskippable = 0
        self._left_out: dict[str, tuple[int, str]] = {}
        self._kinds: Counter[object] = Counter()  # rows of each kind
        self._checks_all = False
        self._has_marked_rows = False
        refuses_weights = self.data.row_weights == "error" and self.format.rows is not PROMPTS
        self._weights = RowWeights(self.format.rows is PAIRS) if refuses_weights else None
        self._wants_train_split = (Split.parse(self.inputs[0].source.split) or Split()).name == Split.name

    def build(self, writer: TokenWriter) -> None:
        # The tokenizer frees the interpreter's lock, so the next batch is rendered while it works on this one.
        with ThreadPoolExecutor(1) as pool:
            waiting: tuple[list[_Pending], Future[list[list[Example]]]] | None = None
            for batch in self._batches(writer):
                texts = [text for pending in batch for side in pending.texts for text in side]
                is_long = sum(len(each.text) for each in texts) > 4 * _BATCH_CHARS
                previous, waiting = (
                    waiting,
                    None if is_long else (batch, pool.submit(self.renderer.encoder.sequences, texts)),
                )
                if previous:
                    self._write(writer, previous[0], previous[1].result())
                if is_long:  # on this thread, where a signal can end it
                    self._write(writer, batch, self.renderer.encoder.sequences(texts))
            if waiting:
                self._write(writer, waiting[0], waiting[1].result())
        self._conclude(writer.rows)
        writer.finish(asdict(self._found) | {"traits": self._traits.as_json()})

    def _batches(self, writer: TokenWriter) -> Iterator[list[_Pending]]:
        batch: list[_Pending] = []
        size = 0
        for record in mapped_records(self.inputs, self.data, self.format.method, self._note):
            pending = self._next_row(record)
            if self._is_marked(record, pending):
                continue
            batch.append(self._render(record, pending, writer))
            size += 64 + sum(len(x.text) + _ATTACHMENT_CHARS * len(x.entries) for side in pending.texts for x in side)
            if size > _BATCH_CHARS or (isinstance(pending.row, Row) and not pending.texts[0]):
                yield batch
                batch, size = [], 0
        yield batch

    def _next_row(self, record: MappedRecord) -> _Pending:
        found = self._found
        pending = _Pending(found.read, record.input_index, record.place, BadRow(""), [], record.columns)
        found.read += 1
        if found.read % (_PROGRESS_ROWS_WITH_MEDIA if self.renderer.media else _PROGRESS_ROWS) == 0:
            self.report(Working(f"Reading {self.inputs[record.input_index].name}: {found.read:,} rows"))
        return pending

    def _is_marked(self, record: MappedRecord, pending: _Pending) -> bool:
        """Counts a row that is not to be trained. It is not read further, since a test row may have no answer."""
        if self.data.marked_rows == "train":
            return False
        names = record.columns.unused if isinstance(record.columns, Columns) else record.fields
        if is_unanswered(record.fields, names):
            self._count(self._left_out, "their prediction is missing or was cut off", pending)
            return True
        if reason := column_mark(record.fields, names, follows_splits=self._wants_train_split):
            self._count(self._left_out, reason, pending)
            self._has_marked_rows = True
        return bool(reason)

    def _render(self, record: MappedRecord, pending: _Pending, writer: TokenWriter) -> _Pending:
        found = self._found
        if isinstance(record.columns, BadRow):
            pending.row = record.columns
            return pending
        mapping = str(record.columns)
        mapping = mapping if mapping in found.mappings or len(found.mappings) < _MOST_MAPPINGS else "other columns"
        found.mappings[mapping] = found.mappings.get(mapping, 0) + 1
        try:
            row = self.format.read(record.fields, record.columns, self.inputs[record.input_index].folder)
            if self.checker:
                hold_against(self.checker, row)
            for attachment in row.attachments:
                writer.attachments.depends_on(attachment)
            pending.texts = [self.renderer.texts(sample, self._train_on, row.reading) for sample in row.samples]
            pending.row = row
        except BadRow as problem:
            pending.row = problem.with_traceback(None)
            return pending
        if self._weights:
            self._weights.check(record.fields, record.columns.unused, self._where(pending))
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

    def _write(self, writer: TokenWriter, batch: list[_Pending], encoded: list[list[Example]]) -> None:
        examples = iter(encoded)
        for pending in batch:
            if isinstance(row := pending.row, BadRow):
                self._refuse(pending, row)
                continue
            tokens = [list(islice(examples, len(side))) for side in pending.texts]
            try:
                sides = list(map(self.renderer.finished, row.samples, tokens, repeat(self._train_on)))
                rows, was_cut = self.limits.fit(row, sides, only_prompt=self.format.rows is PROMPTS)
                self._check(row, pending)
            except BadRow as problem:
                self._refuse(pending, problem)
            except LeftOut as reason:
                self._count(self._left_out, str(reason), pending)
            else:
                self._found.cut += was_cut
                self._found.rebuilt += any(text.is_rebuilt for side in pending.texts for text in side)
                self._add(writer, row, rows, pending)

    def _add(self, writer: TokenWriter, row: Row, rows: list[Sides], pending: _Pending) -> None:
        assert isinstance(pending.columns, Columns)
        self._traits.add(row, pending.columns, pending.number)
        entries = (entry for text in pending.texts[0] for entry in text.entries)
        whole = self.digester(row, pending.columns, entries, self._train_on)
        is_cut_up = len(rows) > 1 and isinstance(row.samples[0], Document)
        origin = {"number": pending.number, "input_index": pending.input_index, "place": pending.place}
        for each in rows:
            known_by = whole.of_piece(each[0][0].tokens.tobytes()) if is_cut_up else whole
            writer.add(each, **origin, row=row, known_by=known_by)

    def _check(self, row: Row, pending: _Pending) -> None:
        """Takes the first rows of each kind on the round trip, and ever fewer of the later ones. Once one has failed,
        all go."""
        sample = row.samples[0]
        keys = frozenset(key for turn in sample.messages for key in turn) if isinstance(sample, Chat) else None
        kind = keys, len(pending.texts[0]) > 1, bool(row.reading.remarks)
        count = self._kinds[kind] = self._kinds[kind] + 1
        stride = 1 << (count // _CHECKED_OF_A_KIND).bit_length()
        if self._train_on == LAST_TOKEN or (count % stride and not self._checks_all):
            return
        try:
            for sample in row.samples:
                check_round_trip(self.renderer, sample, self._train_on)
        except BadRow:
            self._checks_all = True
            raise

    def _refuse(self, pending: _Pending, problem: BadRow) -> None:
        is_about_the_recipe = isinstance(problem, TooLong | ThinkingIsOff)
        skips = self._skips_bad_rows and not is_about_the_recipe
        self._found.skipped += skips
        self._refused += not skips
        self._unskippable += is_about_the_recipe
        if len(shown := self._problems[skips]) < _SHOWN_PROBLEMS:
            is_new_fix = all(earlier.fix != problem.fix for earlier in shown)
            shown.append(Problem(self._where(pending), problem.cause, problem.fix if is_new_fix else ""))

    def _refusal(self) -> UserError:
        read, skipped = self._found.read, not self._refused
        count, shown = self._refused or self._found.skipped, self._problems[skipped]
        more = f" ({count - len(shown):,} more than are shown)" if count > len(shown) else ""
        skipping_helps = self._unskippable < count < read and not self._skips_bad_rows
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
            fix = f"name other rows, or {TRAIN_THEM}" if self._has_marked_rows else fix
            raise UserError(path, " ".join(["there is no row to train on.", *reasons]), fix)
        found.left_out = sum(count for count, _ in self._left_out.values())
        found.notes += reasons
        if self._has_marked_rows:
            self._note(f"If a column of {path} only looks like such a mark, {TRAIN_THEM}.")
        if found.skipped:
            examples = "".join(f"\n  {each.where}: {each.cause}" for each in self._problems[True])
            self._note(f"{path}: skipped {found.skipped:,} bad rows of {found.read:,}, such as:{examples}")
        if found.cut:
            limit = self.limits.max_length
            self._note(f"{path}: {found.cut:,} of {found.read:,} rows were truncated to {limit:,} tokens.")
        if found.rebuilt:
            self._note(
                f"{path}: in {found.rebuilt:,} of {found.read:,} rows the chat template does not write a turn after "
                "its own generation prompt. ft puts it there, so that it is trained as the model meets it in use."
            )
        for remark, (count, first) in self._remarks.items():
            self._note(f"In {count:,} of {found.read:,} rows {remark} (first: {first}).")

    def _where(self, pending: _Pending) -> str:
        return self.inputs[pending.input_index].where(pending.place)

    def _note(self, text: str) -> None:
        if text not in self._found.notes:
            self._found.notes.append(text)
