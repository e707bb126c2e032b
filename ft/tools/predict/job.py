"""The whole job: check the file, answer the rows that are not done yet, and write the output."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Counted, Notice, Working
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow
from ft.engine.device.memory import is_out_of_memory
from ft.engine.generation.choices import Branch
from ft.engine.generation.requests import Sampling
from ft.engine.model.modalities import media_offered
from ft.engine.store.atomic import partial_path, sync
from ft.engine.store.cache import digest
from ft.errors import RunError, UserError, brief
from ft.tools.generator import plan_room
from ft.tools.options import PredictOptions
from ft.tools.predict.answer import FreeAnswers, choose_all, play_all
from ft.tools.predict.columns import PromptColumns
from ft.tools.predict.progress import Prediction, Progress, kept_progress
from ft.tools.predict.rows import Asked, PromptReader
from ft.tools.predict.scores import ScoredReader
from ft.tools.predict.write import WRITERS, Columns, check_fits_a_sheet, with_arrow_columns, write_batches
from ft.tools.runner import Runner


@dataclass
class Survey:
    """What a first pass over the file finds, before any weights load."""

    reader: PromptReader
    columns: Columns = field(default_factory=Columns)
    longest: int = 0
    choice_tokens: int = 0  # in the largest tree of choices
    attachments: str = ""  # a hash of them all
    unanswered: int = 0
    first_unanswered: Asked | None = None

    @cached_property
    def names(self) -> tuple[str, str]:
        """Of the two columns that are added."""
        return self.columns.free_name("prediction"), self.columns.free_name("confidence")

    def added(self, predictions: Iterable[Prediction]) -> Iterator[dict[str, Any]]:
        for answer, confidence in predictions:
            yield dict(zip(self.names, (answer, confidence and float(f"{confidence:.6g}")), strict=True))


def predict_file(runner: Runner, inputs: list[Input], out: Path, options: PredictOptions) -> Survey:
    survey = survey_rows(runner, inputs, options, is_for_sheet=out.suffix.lower() == ".xlsx")
    report = runner.trained.report
    content = [survey.attachments, *(each.content_digest() for each in inputs)]
    key = digest(runner.trained.identity, content, options.model_dump(), asdict(survey.reader.renderer.task))
    with kept_progress(out, key, report) as progress:
        if progress.rows < survey.columns.rows:
            for prediction in predictions(runner, survey, options, progress.rows):
                progress.add(prediction)
                report(Counted("Predicting", progress.rows, survey.columns.rows))
        report(Working(f"Writing {out.name}"))
        _write(survey, progress, out)
    return survey


def answered_rows(runner: Runner, inputs: list[Input], options: PredictOptions) -> list[dict[str, Any]]:
    """The rows that `predict_file` would write."""
    survey = survey_rows(runner, inputs, options)
    added = survey.added(predictions(runner, survey, options))
    return [fields | own for (_, fields, _), own in zip(survey.reader.records(), added, strict=True)]


def _new_reader(runner: Runner, inputs: list[Input], options: PredictOptions) -> PromptReader:
    trained = runner.trained
    renderer = trained.renderer
    renderer = renderer if options.system is None else renderer.with_task(system=options.system or None)
    choices = trained.task.choices if options.choices == "auto" and not options.temperature else options.choices
    choices = choices if isinstance(choices, list) else []
    if choices or options.temperature:
        trained.require_text("`--choices`" if choices else "`--temperature`")
    toolbox = None if choices else trained.new_toolbox()
    columns = PromptColumns(renderer.task, replaces_system=options.system is not None)
    kind = PromptReader if trained.base.head.writes_text else ScoredReader
    return kind(trained, renderer, columns, inputs, plan_room(trained).longest, trained.report, toolbox, choices)


def survey_rows(runner: Runner, inputs: list[Input], options: PredictOptions, *, is_for_sheet: bool = False) -> Survey:
    reader = _new_reader(runner, inputs, options)
    if not reader.trained.spec.media and media_offered(reader.trained.base.config) and (media := reader.media()):
        runner.take_media(media)
        reader = _new_reader(runner, inputs, options)
    survey = Survey(reader)
    report = reader.report
    choices = None
    report(Working(f"Reading {reader.inputs[0].source.path}"))
    for where, fields, folder in reader.records():
        survey.columns.add(fields)
        if is_for_sheet:
            check_fits_a_sheet(where, fields, survey.columns)
        if isinstance((asked := reader.ask(where, fields, folder)).prompt, np.ndarray):
            survey.longest = max(survey.longest, len(asked.prompt))
            if asked.choices is not choices:
                choices = asked.choices
                survey.choice_tokens = max(survey.choice_tokens, Branch.of(choices).size)
            for entry in reader.trained.base.media.entries_in([asked.prompt]):
                survey.attachments = digest(survey.attachments, entry.digest)
        else:
            survey.unanswered, survey.first_unanswered = survey.unanswered + 1, survey.first_unanswered or asked
    if (first := survey.first_unanswered) and isinstance(problem := first.prompt, BadRow):
        if not survey.longest:
            raise UserError(first.where, problem.cause, problem.fix)
        count = f"{survey.unanswered:,} of {survey.columns.rows:,} rows"
        report(Notice(f"{count} get no prediction, such as {first.where}: {problem.cause}."))
    if not survey.columns.rows:
        raise UserError(reader.inputs[0].source.path, "there are no rows here", "check that the file is the right one")
    return survey


def predictions(runner: Runner, survey: Survey, options: PredictOptions, done: int = 0) -> Iterator[Prediction]:
    """One for each row after the first `done`."""
    try:
        yield from _predictions(runner, survey, options, done)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("The device ran out of memory. Free some, and try again.") from None


def _predictions(runner: Runner, survey: Survey, options: PredictOptions, done: int) -> Iterator[Prediction]:
    reader = survey.reader
    trained = reader.trained
    asked = (reader.ask(*record) for record in islice(reader.records(), done, None))
    if isinstance(reader, ScoredReader):
        yield from reader.predictions(runner.model(options.side), asked)
        return
    longest = min(survey.longest + options.max_new_tokens, reader.longest)
    longest = survey.longest + survey.choice_tokens if reader.choices else longest
    sampling = Sampling(options.max_new_tokens, frozenset(reader.renderer.stop_tokens), options.temperature)
    with runner.generator(options.side, plan_room(trained, None if reader.toolbox else longest)) as generator:
        if reader.choices:
            yield from choose_all(generator, asked, reader.choices)
        elif reader.toolbox:
            player = trained.player(reader.toolbox, generator.room.longest)
            yield from play_all(generator, player, asked, sampling, options.seed, done)
        else:
            answers = FreeAnswers(generator, reader.renderer, sampling, options.seed)
            yield from answers((each.prompt if isinstance(each.prompt, np.ndarray) else None for each in asked), done)
            if answers.cut_off:
                reader.report(Notice(f"{answers.cut_off:,} answers were cut off; `--max-new-tokens` allows more."))


def _write(survey: Survey, progress: Progress, out: Path) -> None:
    reader = survey.reader
    columns = survey.columns
    names = survey.names
    columns.kinds |= {names[0]: {float if isinstance(reader, ScoredReader) else str}, names[1]: {float}}
    added = survey.added(progress)
    partial = partial_path(out)
    try:
        if out.suffix.lower() == ".parquet" and all(each.kind == "columnar" for each in reader.inputs):
            batches = chain.from_iterable(each.arrow_batches() for each in reader.inputs)
            write_batches(partial, with_arrow_columns(batches, added, {name: columns.kinds[name] for name in names}))
        else:
            rows = (fields | own for (_, fields, _), own in zip(reader.records(), added, strict=True))
            WRITERS[out.suffix.lower()](partial, rows, columns)
        sync(partial)
        partial.replace(out)
    except ValueError as error:
        cause = f"the rows cannot be written ({brief(error)})"
        raise UserError(str(out), cause, "leave the input unchanged while this runs, or write .jsonl") from None
    finally:
        partial.unlink(missing_ok=True)
