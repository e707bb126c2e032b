"""The whole job: check the file, answer the rows that are not done yet, and write the output."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Counted, Notice, Working
from ft.engine.data.columns import named_in
from ft.engine.data.read.inputs import FileSettings, find_inputs
from ft.engine.data.read.record import BadRow
from ft.engine.data.schema.constraint import Constraint
from ft.engine.device.memory import is_out_of_memory
from ft.engine.generation.choices import Branch
from ft.engine.generation.requests import Sampling
from ft.engine.model.modalities import media_offered
from ft.engine.store.cache import digest
from ft.errors import RunError, UserError
from ft.recipes.schema import Source
from ft.tools.constraints import constraint_for, schema_for
from ft.tools.generator import plan_room
from ft.tools.options import PredictOptions
from ft.tools.predict.answer import FreeAnswers, SchemaAnswers, choose_all, play_all
from ft.tools.predict.columns import PromptColumns
from ft.tools.predict.fields import FieldColumns
from ft.tools.predict.progress import Prediction, kept_progress
from ft.tools.predict.rows import Asked, PromptReader
from ft.tools.predict.scores import ScoredReader
from ft.tools.runner import Runner
from ft.tools.table.output import write_table
from ft.tools.table.read import read_table
from ft.tools.table.table import Extended, Table
from ft.tools.table.values import stored


@dataclass
class Survey:
    """What a first pass over the rows finds, before any weights load."""

    reader: PromptReader
    constraint: Constraint | None = None
    fields: FieldColumns | None = None  # both under a schema
    longest: int = 0
    choice_tokens: int = 0  # in the largest tree of choices
    attachments: str = ""  # a hash of them all
    unanswered: int = 0
    first_unanswered: Asked | None = None

    @property
    def added(self) -> dict[str, type]:
        """The columns that a `Prediction` fills."""
        if self.fields:
            return self.fields.added
        if isinstance(self.reader, ScoredReader):
            return {"prediction": float, "confidence": float}
        return {"prediction": str, "confidence": float} | ({} if self.reader.choices else {"cut_off": bool})


@dataclass(frozen=True)
class Written:
    rows: int
    added: list[str]  # the columns' names
    choices: int  # 0 for free answers
    cut_off: int


def predict_file(runner: Runner, source: Source, out: Path, options: PredictOptions) -> Written:
    report = runner.trained.report
    with _read(runner, source, options, out) as table:
        survey = survey_rows(runner, table, options)
        task = asdict(survey.reader.renderer.task)
        key = digest(runner.trained.identity, survey.attachments, table.digests, options.model_dump(), task)
        with kept_progress(out, key, report) as progress:
            if progress.rows < table.row_count:
                for prediction in predictions(runner, survey, options, progress.rows):
                    progress.add(prediction)
                    report(Counted("Predicting", progress.rows, table.row_count))
            report(Working(f"Writing {out.name}"))
            names = write_table(table, out, survey.added, progress)
            cut_off = sum(bool(dict(zip(survey.added, each, strict=True)).get("cut_off")) for each in progress)
        return Written(len(table.rows), names, len(survey.reader.choices), cut_off)


def answered_rows(runner: Runner, source: Source, options: PredictOptions) -> list[dict[str, Any]]:
    """The rows that `predict_file` would write."""
    with _read(runner, source, options) as table:
        survey = survey_rows(runner, table, options)
        made = list(predictions(runner, survey, options))
        return list(map(stored, Extended(table, survey.added, made).objects()))


def _read(
    runner: Runner, source: Source, options: PredictOptions, out: Path | None = None
) -> AbstractContextManager[Table]:
    trained = runner.trained

    def note(text: str) -> None:
        trained.report(Notice(text))

    trained.report(Working(f"Reading {source.path}"))
    source = source.model_copy(update={"sheet": options.sheet, "encoding": options.encoding})
    wanted = frozenset().union(*map(named_in, trained.task.columns))
    inputs = find_inputs(source, note, FileSettings(columns=wanted))
    return read_table(inputs, wanted, note, out, of_prompts=True)


def _new_reader(runner: Runner, table: Table, options: PredictOptions) -> PromptReader:
    trained = runner.trained
    renderer = trained.renderer
    renderer = renderer if options.system is None else renderer.with_task(system=options.system or None)
    takes_own = options.choices == "auto" and not options.temperature and options.given_schema() is None
    choices = trained.task.choices if takes_own else options.choices
    choices = choices if isinstance(choices, list) else []
    if choices or options.temperature:
        trained.require_text("`--choices`" if choices else "`--temperature`")
    toolbox = None if choices else trained.new_toolbox()
    columns = PromptColumns(renderer.task, replaces_system=options.system is not None)
    kind = PromptReader if trained.base.head.writes_text else ScoredReader
    return kind(trained, renderer, columns, table, plan_room(trained).longest, trained.report, toolbox, choices)


def survey_rows(runner: Runner, table: Table, options: PredictOptions) -> Survey:
    reader = _new_reader(runner, table, options)
    if not reader.trained.spec.media and media_offered(reader.trained.base.config) and (media := reader.media()):
        runner.take_media(media)
        reader = _new_reader(runner, table, options)
    schema = None if reader.choices else schema_for(reader.trained, options)
    survey = Survey(reader, constraint_for(reader.renderer, schema), None if schema is None else FieldColumns(schema))
    choices = None
    for record in table.records():
        if isinstance((asked := reader.ask(*record)).prompt, np.ndarray):
            survey.longest = max(survey.longest, len(asked.prompt))
            if asked.choices is not choices:
                choices = asked.choices
                survey.choice_tokens = max(survey.choice_tokens, Branch.of(choices).size)
            for entry in reader.trained.base.media.entries_in([asked.prompt]):
                survey.attachments = digest(survey.attachments, entry.digest)
        else:
            survey.unanswered += 1
            survey.first_unanswered = survey.first_unanswered or asked
    if (first := survey.first_unanswered) and isinstance(problem := first.prompt, BadRow):
        if not survey.longest:
            raise UserError(first.where, problem.cause, problem.fix)
        count = f"{survey.unanswered:,} of {table.row_count:,} rows"
        reader.report(Notice(f"{count} get no prediction, such as {first.where}: {problem.cause}."))
    return survey


def predictions(runner: Runner, survey: Survey, options: PredictOptions, done: int = 0) -> Iterator[Prediction]:
    """One for each row after the first `done`."""
    try:
        for answer, confidence, *more in _predictions(runner, survey, options, done):
            yield answer, confidence and float(f"{confidence:.6g}"), *more
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("The device ran out of memory. Free some, and try again.") from None


def _predictions(runner: Runner, survey: Survey, options: PredictOptions, done: int) -> Iterator[Prediction]:
    reader = survey.reader
    trained = reader.trained
    asked = (reader.ask(*record) for record in islice(reader.table.records(), done, None))
    if isinstance(reader, ScoredReader):
        yield from reader.predictions(runner.model(options.side), asked)
        return
    longest = min(survey.longest + options.max_new_tokens, reader.longest)
    longest = survey.longest + survey.choice_tokens if reader.choices else longest
    stops = frozenset(reader.renderer.stop_tokens)
    sampling = Sampling(
        options.max_new_tokens, stops, options.temperature, records_kept=False, constraint=survey.constraint
    )
    with runner.generator(options.side, plan_room(trained, None if reader.toolbox else longest)) as generator:
        if reader.choices:
            yield from choose_all(generator, asked, reader.choices)
        elif reader.toolbox:
            player = trained.player(reader.toolbox, generator.room.longest)
            yield from play_all(generator, player, asked, sampling, options.seed, done)
        else:
            given = generator, reader.renderer, sampling, options.seed
            answers = SchemaAnswers(*given, survey.fields, trained.report) if survey.fields else FreeAnswers(*given)
            yield from answers((each.prompt if isinstance(each.prompt, np.ndarray) else None for each in asked), done)
