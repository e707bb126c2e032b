"""`ft init`: finds the data, has a recipe proposed, and writes it without replacing anything."""

import shlex
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.methods import METHODS
from ft.recipes.schema import Recipe
from ft.tools.init.files import SCHEMA_LINE, create, path_from, refuse_taken, write_schema
from ft.tools.init.survey import survey
from ft.tools.init.task import Ask, find_task, lookalikes

_SAMPLE = "sample.csv"
_TABLES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")


@dataclass(frozen=True)
class Options:
    data: str | None = None
    model: str | None = None
    out: Path | None = None
    method: str | None = None
    answer: str | None = None
    teacher: str | None = None


def write_recipe(options: Options, ask: Ask | None, report: Report) -> Path:
    """Without `ask`, the likeliest answer to each question is taken."""
    method = METHODS.get(options.method or "")
    if options.teacher and not (method := method or next(x for x in METHODS.values() if x.has_teacher)).has_teacher:
        raise UserError("--teacher", f"this does not apply to `{method}`", "remove it or `--method`")
    if options.out:
        refuse_taken(options.out)
    paths = _resolved(options.data or _find_data(ask, report), options.model)
    source = paths.data.train[0]
    out = options.out or Path((Path(source.path).name.partition(".")[0].strip("*?- ") or "recipe") + ".yaml")
    refuse_taken(out)
    report(Working(f"Looking at {source.path}"))
    found = survey(source, lambda text: report(Notice(text)))

    def take_the_likeliest(question: str, columns: list[str]) -> str:
        report(Notice(f"`{columns[0]}` is taken as the answer, and not `{columns[1]}`. `--answer` names another."))
        return columns[0]

    task = find_task(found, method, options.answer, ask or take_the_likeliest)
    if task.method.needs_rewards and not (method or task.reference):
        fix = "add `--teacher MODEL` to learn its answers, or `--method grpo` and name a reward; or add the answers"
        raise UserError(source.path, "these are questions without answers, so they need a teacher or a reward", fix)
    if alike := lookalikes(task.labels):
        spellings = " and ".join(map(ascii, alike))
        report(Notice(f"{spellings} will be learned as different labels. If they are one, spell them alike."))
    # These import torch, so only once the data is known to make sense.
    with heavy_imports():
        from ft.engine.device.detect import detect
        from ft.tools.init.models import TEACHERS, fitting_model
        from ft.tools.init.propose import PLAIN_TEMPLATE, Proposal

    hardware = detect()
    fitting = fitting_model(hardware, with_teacher=task.method.has_teacher, with_pictures=found.has_pictures)
    model = paths.model.name if options.model else fitting
    teacher = (
        _resolved(source.path, options.teacher, "--teacher").model.name if options.teacher else TEACHERS.get(model)
    )
    if task.method.has_teacher and not teacher:
        raise UserError("--teacher", f"ft knows no teacher for {model}", "name a model or run with the same tokenizer")
    proposal = Proposal(found, task, model, hardware, report, teacher if task.method.has_teacher else None)
    sheet = proposal.make()
    device = "a CPU" if hardware.device == "cpu" else f"the {hardware.free_memory / 1e9:.0f} GB that are free here"
    sheet.put(
        "model.name", path_from(out, proposal.model), "" if options.model else f"suits {device}; larger learns more"
    )
    if proposal.teacher:
        sheet.put("distill.teacher", path_from(out, proposal.teacher), "best one that is already tuned for the task")
    sheet.put("data.train", path_from(out, source.path))
    if proposal.template == str(PLAIN_TEMPLATE):
        refuse_taken(template := out.with_name(f"{out.stem}.chat.jinja"))
        create(template, PLAIN_TEMPLATE.read_text(encoding="utf-8"))
        sheet.put("model.chat_template", template.name, sheet.entries["model.chat_template"][1])
    heading = [
        SCHEMA_LINE,
        f"{proposal.about} To see what is learned: ft check {shlex.quote(out.name)} --show 2",
    ]
    create(out, sheet.text(heading))
    write_schema(out, report)
    return out


def _find_data(ask: Ask | None, report: Report) -> str:
    tables = sorted(x.name for x in Path().iterdir() if x.suffix.lower() in _TABLES and x.name[0] not in ".~")
    if len(tables) > 1 and ask:
        return ask("Which file holds the data?", tables)
    if len(tables) > 1:
        fix = f"name one: ft init {shlex.quote(tables[0])}"
        raise UserError("DATA", f"there are {len(tables)} data files here", fix)
    if tables:
        report(Notice(f"No data was named, so the recipe is for {tables[0]}, the only table here."))
        return tables[0]
    refuse_taken(Path(_SAMPLE))
    create(Path(_SAMPLE), (resources.files("ft.tools.init") / _SAMPLE).read_text(encoding="utf-8"))
    report(Notice(f"No data was named, so {_SAMPLE} now holds some model-written rows to try. For yours: ft init FILE"))
    return _SAMPLE


def _resolved(data: str, model: str | None, flag: str = "--model") -> Recipe:
    """Tells paths from Hub names as a recipe does."""
    try:
        return load_recipe({"model": model or "any/model", "data": data})
    except UserError as error:
        problem = error.problems[0]
        raise UserError(flag if "model" in problem.where else "DATA", problem.cause, problem.fix) from None
