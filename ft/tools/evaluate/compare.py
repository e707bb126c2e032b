"""`ft eval`: the model that a run found and the one that it made, on the same rows."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.data.media import attachments_of, previews
from ft.engine.model.modalities import media_needed
from ft.engine.model.origin import checked_spec
from ft.engine.store.atomic import write_text
from ft.engine.store.cache import digest
from ft.engine.store.run import ANSWERS, EVALUATIONS, SUMMARY, StoredRun
from ft.errors import UserError
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.evaluate.exported import Export
from ft.tools.evaluate.figures import Outcome, differences, label_figures, score_outcome
from ft.tools.evaluate.metric import Metric
from ft.tools.evaluate.questions import Question
from ft.tools.evaluate.rows import recipe_to_read, select_rows
from ft.tools.evaluate.tasks import Tasks
from ft.tools.options import EvalOptions, Side
from ft.tools.stored import Named
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    answers: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.summary))


def evaluate(model: Named, options: EvalOptions, report: Report) -> Evaluation:
    """Only a run has a base to compare with, and a folder to save the answers in."""
    with tempfile.TemporaryDirectory(prefix="ft-eval-") as scratch:
        trained = _open(model, options, Path(scratch, "model"), report)
        for name in ("tasks", "metric", "export"):
            if getattr(options, name):
                trained.require_text(f"`--{name}`")
        export = options.export and Export.find(options.export, options.llama_cpp)
        evaluator = _evaluator(trained, options)
        sides: list[Side] = ["base", "tuned"] if trained.run else ["tuned"]
        outcomes: dict[str, Outcome] = {side: evaluator.run_on(side) for side in sides}
        if export:
            outcomes["export"] = evaluator.run_on_export(export)
    run = trained.run
    selection = evaluator.selection
    summary = {"base": None, **_figures(evaluator, outcomes), "base_model": run and _base_name(run, trained)}
    summary |= {"data": selection and selection.description, "rows": len(selection.indices) if selection else 0}
    summary |= {"answers": len(evaluator.questions), "checkpoint": options.checkpoint, "system": options.system}
    summary["exported"] = export and export.path.name
    answers = [_answer_line(question, index, outcomes) for index, question in enumerate(evaluator.questions)]
    name = _file_name(selection.name if selection else "tasks", summary)
    return Evaluation(summary | {"saved": run and _save(run, name, summary, answers, report)}, answers)


def _open(model: Named, options: EvalOptions, scratch: Path, report: Report) -> Trained:
    if isinstance(model, StoredRun):
        started = checked_spec(model, report, loads_base=True, loads_adapter=True)
        return Trained.at(model, started, options.checkpoint, scratch, report)
    trained = Trained.open(model, report)
    media = options.data and media_needed(recipe_to_read(trained, options.data), trained.base.config)
    return trained.with_media(media) if media else trained


def _evaluator(trained: Trained, options: EvalOptions) -> Evaluator:
    run = trained.run
    metrics = list(map(Metric.load, options.metric))
    tasks = Tasks.find(options.tasks, options.limit) if options.tasks else None
    has_only_tasks = tasks and not (options.data or (run and run.recipe.data.eval) or options.export or metrics)
    selection = None if has_only_tasks else select_rows(trained, options)
    step = (run.shipped_step if run else 0) if options.checkpoint is None else options.checkpoint
    has_export = bool(options.export)
    evaluator = Evaluator(trained, selection, step, options.max_new_tokens, metrics, tasks, has_export=has_export)
    if metrics and not evaluator.questions:
        raise UserError("--metric", "these rows have no questions to answer", "remove it")
    if options.system is not None and (own := _with_own_system(evaluator.questions, options.system)):
        text = f"{own:,} questions have a system prompt of their own, which `--system` does not replace."
        trained.report(Notice(text))
    return evaluator


def _base_name(run: StoredRun, trained: Trained) -> str:
    adapter = trained.untuned.saved_adapter
    return run.spec.weights.name + (f" with the adapter in {adapter}" if adapter else "")


def _with_own_system(questions: list[Question], system: str) -> int:
    firsts = (each.prompt[0] for each in questions if isinstance(each.prompt, list))
    return sum(first["role"] in ("system", "developer") and first["content"] != system for first in firsts)


def _figures(evaluator: Evaluator, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    recipe = evaluator.selection.recipe if evaluator.selection else None
    truths = evaluator.truths
    scores = {side: score_outcome(recipe, own, outcomes.get("base", own), truths) for side, own in outcomes.items()}
    figures: dict[str, Any] = {side: own.values for side, own in scores.items()}
    figures["intervals"] = {side: own.intervals for side, own in scores.items()}
    figures["differences"] = {
        new: differences(scores[new], scores[old]) for old, new in zip(scores, list(scores)[1:], strict=False)
    }
    return figures | {
        "labels": {side: label_figures(own, truths) for side, own in outcomes.items() if own.labels} or None
    }


def _answer_line(question: Question, index: int, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    def of(own: Outcome) -> dict[str, Any]:
        label = dict(zip(("label", "confidence"), own.labels[index], strict=True)) if own.labels else {}
        episode = {"messages": messages} if (messages := own.answers[index].messages) else {}
        response = own.answers[index].response
        reasoning = {"reasoning": response.reasoning} if response.reasoning else {}
        return {"answer": response.answer, **reasoning, **own.marks[index], **label, **episode}

    sides = {side: of(own) for side, own in outcomes.items()}
    shown = previews(attachments_of(question.whole_prompt))
    expected = question.expected and question.expected.answer
    return {"where": question.where, "prompt": question.prompt, **shown, "expected": expected, **sides}


def _file_name(rows: str, summary: dict[str, Any]) -> str:
    """An evaluation of a checkpoint, of an export or under another system prompt does not replace the usual one."""
    step = "" if summary["checkpoint"] is None else f"step-{summary['checkpoint']}"
    system = "" if summary["system"] is None else f"system-{digest(summary['system'])[:6]}"
    return "-".join(filter(None, [rows, step, system, summary["exported"] and Path(summary["exported"]).stem]))


def _save(run: StoredRun, name: str, summary: dict[str, Any], answers: list[Any], report: Report) -> str | None:
    folder = run.path / EVALUATIONS
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / (name + ANSWERS), "".join(json.dumps(each, default=str) + "\n" for each in answers))
        write_text(folder / (name + SUMMARY), json.dumps({**summary, "fingerprint": run.fingerprint}, indent=2) + "\n")
    except OSError as error:
        report(Notice(f"The answers are not saved, because {folder} cannot be written: {error.strerror}."))
        return None
    return str(folder / (name + ANSWERS))
