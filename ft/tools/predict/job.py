"""The whole job: check the file, answer the rows that are not done yet, and write the output."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ft.engine.core.events import Counted, Notice, Report, Working
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow
from ft.engine.device.memory import is_out_of_memory
from ft.engine.generation.choices import Branch
from ft.engine.generation.requests import Sampling
from ft.engine.model.modalities import media_offered
from ft.engine.store.atomic import partial_path, sync
from ft.engine.store.cache import digest
from ft.errors import RunError, UserError, brief
from ft.tools.generator import generating, plan_room
from ft.tools.predict.answer import FreeAnswers, choose_all, play_all
from ft.tools.predict.progress import Prediction, Progress, kept_progress
from ft.tools.predict.rows import Asked, PromptReader
from ft.tools.predict.scores import ScoredReader
from ft.tools.predict.write import WRITERS, Columns, check_fits_a_sheet, with_arrow_columns, write_batches
from ft.tools.trained import Side, Trained


@dataclass(frozen=True)
class Settings:
    side: Side
    choices: list[str] | bool  # True: the run's own, if it has any
    system: str | None
    max_new_tokens: int
    temperature: float
    seed: int


@dataclass
class Survey:
    """What a first pass over the file finds, before any weights load."""

    columns: Columns = field(default_factory=Columns)
    longest: int = 0
    choice_tokens: int = 0  # in the largest tree of choices
    attachments: str = ""  # a hash of them all
    unanswered: int = 0
    first_unanswered: Asked | None = None


@dataclass(frozen=True)
class Predicted:
    rows: int
    names: tuple[str, str]
    choices: int


def predict(trained: Trained, inputs: list[Input], out: Path, settings: Settings, report: Report) -> Predicted:
    renderer = trained.renderer
    renderer = renderer if settings.system is None else renderer.with_task(system=settings.system or None)
    choices = trained.task.choices if settings.choices is True and not settings.temperature else settings.choices
    choices = choices if isinstance(choices, list) else []
    if (choices or settings.temperature) and not trained.base.head.writes_text:
        raise UserError(
            "--choices" if choices else "--temperature", f"this is {trained.base.head.description}", "remove it"
        )
    toolbox = None if choices else trained.new_toolbox()
    kind = PromptReader if trained.base.head.writes_text else ScoredReader
    reader = kind(trained, renderer, inputs, plan_room(trained).longest, report, toolbox, choices)
    if not trained.spec.media and media_offered(trained.base.config) and (media := reader.media()):
        return predict(trained.with_media(media), inputs, out, settings, report)
    survey = _survey(reader, out, report)
    names = survey.columns.free_name("prediction"), survey.columns.free_name("confidence")
    content = [survey.attachments, *(each.content_digest() for each in inputs)]
    key = digest(trained.identity, content, asdict(settings), asdict(renderer.task), choices)
    with kept_progress(out, key, report) as progress:
        if progress.rows < survey.columns.rows:
            try:
                for prediction in _predictions(reader, survey, settings, progress.rows):
                    progress.add(prediction)
                    report(Counted("Predicting", progress.rows, survey.columns.rows))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise RunError("The device ran out of memory. Free some; the same command then goes on.") from None
        report(Working(f"Writing {out.name}"))
        _write(reader, survey.columns, names, progress, out)
    return Predicted(survey.columns.rows, names, len(choices))


def _survey(reader: PromptReader, out: Path, report: Report) -> Survey:
    survey = Survey()
    choices = None
    report(Working(f"Reading {reader.inputs[0].source.path}"))
    for where, fields, folder in reader.records():
        survey.columns.add(fields)
        if out.suffix.lower() == ".xlsx":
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


def _predictions(reader: PromptReader, survey: Survey, settings: Settings, done: int) -> Iterator[Prediction]:
    trained, asked = reader.trained, (reader.ask(*record) for record in islice(reader.records(), done, None))
    prompts = (each.prompt if isinstance(each.prompt, np.ndarray) else None for each in asked)
    longest = min(survey.longest + settings.max_new_tokens, plan_room(trained).longest)
    room = plan_room(trained, survey.longest + survey.choice_tokens if reader.choices else longest)
    model = trained.load(settings.side)
    if isinstance(reader, ScoredReader):
        with model.using(trained.fastest_route(model)):
            yield from reader.predictions(model, asked)
        return
    room = plan_room(trained) if reader.toolbox else room
    with model.using(trained.fastest_route(model)), generating(model, room) as generator:
        if reader.choices:
            yield from choose_all(generator, asked, reader.choices)
            return
        sampling = Sampling(settings.max_new_tokens, frozenset(reader.renderer.stop_tokens), settings.temperature)
        if reader.toolbox:
            yield from play_all(
                generator, trained.player(reader.toolbox, room.longest), asked, sampling, settings.seed, done
            )
            return
        yield from (answers := FreeAnswers(generator, reader.renderer, sampling, settings.seed))(prompts, done)
    if answers.cut_off:
        reader.report(Notice(f"{answers.cut_off:,} answers were cut off; `--max-new-tokens` allows more."))


def _write(reader: PromptReader, columns: Columns, names: tuple[str, str], progress: Progress, out: Path) -> None:
    columns.kinds |= {names[0]: {float if isinstance(reader, ScoredReader) else str}, names[1]: {float}}
    rounded = ((text, confidence and float(f"{confidence:.6g}")) for text, confidence in progress)
    added, partial = (dict(zip(names, each, strict=True)) for each in rounded), partial_path(out)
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
