"""`ft predict --url`: a remote model's answer beside each row, or the reason why there is none."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ft.engine.core.events import Counted, Notice, Working
from ft.engine.core.task import Task
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Chat, RowFormat
from ft.engine.data.read.inputs import find_inputs
from ft.engine.data.read.record import BadRow
from ft.engine.generation.endpoint import ChatReply, RequestFailed
from ft.engine.store.cache import digest
from ft.errors import UserError
from ft.recipes.methods import PROMPTS, usual_method
from ft.recipes.schema import Source
from ft.tools.options import PredictOptions
from ft.tools.outputs import refuse_taken
from ft.tools.predict.columns import PromptColumns
from ft.tools.remote.client import ChatRequest, Outage, RemoteModel, seed_for
from ft.tools.remote.forms import Form, OneOf, UnderSchema, Unusable
from ft.tools.remote.replies import ReplyLog, kept_replies, log_path
from ft.tools.table.output import check_output, write_table
from ft.tools.table.read import read_table
from ft.tools.table.table import Extended, Table
from ft.tools.table.values import stored

_NOT_ASKED = {"error": "it was not asked, because the server had stopped answering"}


@dataclass(frozen=True)
class Labelled:
    rows: int
    added: list[str]  # the columns' names
    cut_off: int
    failed: int  # rows whose request may succeed another time


def predict_file(
    model: RemoteModel, source: Source, out: Path, options: PredictOptions, *, overwrite: bool
) -> Labelled:
    """An output with failed rows is replaced unasked by the same command, unless it has been edited."""
    check_output(out, source, overwrite=overwrite or log_path(out).exists())
    with _read(model, source, options, out) as table, kept_replies(out) as log:
        job = _Job(model, table, options, log)
        refuse_taken(out, overwrite=overwrite, is_own=lambda file: job.mark_of(file) in log)
        outage = None
        try:
            job.ask()
        except Outage as error:
            outage = error
        model.report(Working(f"Writing {out.name}"))
        names = write_table(table, out, job.columns, job)
        log[job.mark_of(out)] = None
        counts = job.account()
        log.is_needed_again = bool(counts["failed"])
        if outage:
            raise Outage(f"{outage} {out} has the answers so far; run the same command again for the others.")
        return Labelled(len(table.rows), names, counts["cut_off"], counts["failed"])


def answered_rows(model: RemoteModel, source: Source, options: PredictOptions) -> list[dict[str, Any]]:
    """The rows that `predict_file` would write."""
    with _read(model, source, options) as table, tempfile.TemporaryFile() as file:
        job = _Job(model, table, options, ReplyLog(file))
        try:
            job.ask()
        except Outage as error:
            model.report(Notice(str(error)))
        job.account()
        return list(map(stored, Extended(table, job.columns, job).objects()))


def _read(
    model: RemoteModel, source: Source, options: PredictOptions, out: Path | None = None
) -> AbstractContextManager[Table]:
    def note(text: str) -> None:
        model.report(Notice(text))

    model.report(Working(f"Reading {source.path}"))
    inputs = find_inputs(source.model_copy(update={"sheet": options.sheet, "encoding": options.encoding}), note)
    return read_table(inputs, frozenset(), note, out, of_prompts=True)


def _form(options: PredictOptions) -> Form:
    if schema := options.given_schema():
        return UnderSchema(schema)
    return OneOf(options.choices) if isinstance(options.choices, list) else Form()


class _Job:
    """A reply is known by its request, so it also serves after the file was sorted or added to, and for equal rows."""

    def __init__(self, model: RemoteModel, table: Table, options: PredictOptions, log: ReplyLog) -> None:
        self._model = model
        self._table = table
        self._options = options
        self._log = log
        self._form = _form(options)
        self._format = RowFormat(usual_method(PROMPTS), options.system or None, True, 0, json_as_text=False)
        self._columns = lru_cache(1000)(self._find_columns)
        self.columns = self._form.columns | {"error": str}
        self._keys = [key for key, _ in self._requests()]  # for a row that cannot be asked, the reason
        if not any(isinstance(key, str) for key in self._keys) and isinstance(problem := self._keys[0], BadRow):
            raise UserError(next(table.records())[0], problem.cause, problem.fix)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return (tuple(map(self._outcome(key).get, self.columns)) for key in self._keys)

    def mark_of(self, output: Path) -> str:
        with output.open("rb") as file:
            return digest(self._keys, hashlib.file_digest(file, "sha256").hexdigest())

    def ask(self) -> None:
        """Rows that have failed before come last, so that they cannot keep the others from being asked."""
        model = self._model
        rows = Counter(key for key in self._keys if isinstance(key, str))
        new = {key for key in rows if key not in self._log}
        failed = {key for key in rows if key in self._log and "error" in self._log[key]}
        done = rows.total() - sum(rows[key] for key in new | failed)
        if done:
            model.has_earlier_replies = True
            model.report(Notice(f"Going on after the {done:,} rows that are done."))

        def requests() -> Iterator[tuple[str, ChatRequest]]:
            for wanted in filter(None, (new, failed)):
                for key, request in self._requests():
                    if request and isinstance(key, str) and key in wanted:
                        wanted.remove(key)
                        yield key, request

        def receive(key: str, reply: ChatReply | RequestFailed) -> None:
            nonlocal done
            self._log[key] = self._values(reply)
            done += rows[key]
            model.report(Counted(f"Asking {model.name}", done, rows.total()))

        model.report(Working(f"Asking {model.name} at {model.endpoint.url}"))
        model.ask_all(requests(), receive)

    def account(self) -> Counter[str]:
        """Counts the rows that are `cut_off` or `failed`, and reports those without a prediction."""
        counts: Counter[str] = Counter()
        example = ""
        for key, (where, _, _) in zip(self._keys, self._table.records(), strict=True):
            outcome = self._outcome(key)
            counts["cut_off"] += bool(outcome.get("cut_off"))
            if "error" in outcome:
                counts["unanswered"] += 1
                counts["failed"] += isinstance(key, str)
                example = example or f"{where}: {outcome['error']}"
        if example:
            count = f"{counts['unanswered']:,} of {self._table.row_count:,} rows"
            self._model.report(Notice(f"{count} have an `error` and no prediction, such as {example}."))
        return counts

    def _outcome(self, key: str | BadRow) -> dict[str, Any]:
        if isinstance(key, BadRow):
            return {"error": key.cause}
        return self._log.get(key, _NOT_ASKED)

    def _values(self, reply: ChatReply | RequestFailed) -> dict[str, Any]:
        if isinstance(reply, RequestFailed):
            return {"error": str(reply)}
        try:
            return self._form.read(reply)
        except Unusable as problem:
            return {"error": str(problem)} | ({} if reply.is_complete else {"cut_off": True})

    def _requests(self) -> Iterator[tuple[str | BadRow, ChatRequest | None]]:
        for number, (_, fields, folder) in enumerate(self._table.records()):
            try:
                request = self._request(number, fields, folder)
            except BadRow as problem:
                yield problem.with_traceback(None), None
            else:
                yield digest(self._model.identity, asdict(request)), request

    def _request(self, number: int, fields: dict[str, Any], folder: Path) -> ChatRequest:
        options = self._options
        question = self._format.read(fields, self._columns(tuple(fields)), folder).samples[0]
        if not isinstance(question, Chat):
            raise BadRow("the row is not a prompt", "give a column `prompt` or `messages`")
        seed = {"seed": seed_for(options.seed, number)} if options.temperature else {}
        return self._form.request(
            question, logprobs=True, **seed, temperature=options.temperature, max_tokens=options.max_new_tokens
        )

    def _find_columns(self, names: tuple[str, ...]) -> Columns:
        finder = PromptColumns(Task(), replaces_system=self._options.system is not None)
        columns = finder.find(dict.fromkeys(names, ""))
        if not finder.is_expected(columns):
            self._model.report(Notice(f"The prompts are made from: {Columns(columns.roles, ())}"))
        return columns
