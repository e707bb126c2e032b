"""`ft eval`: the model that a run found and the one that it made, on the same rows."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.data.media import attachments_of, previews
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
from ft.tools.evaluate.rows import Wanted, select_rows
from ft.tools.evaluate.tasks import Tasks
from ft.tools.trained import SIDES, Trained


@dataclass(frozen=True)
class Options:
    wanted: Wanted
    max_new_tokens: int | None
    checkpoint: int | None
    metrics: list[str]
    tasks: list[str]
    export: Path | None
    llama_cpp: Path | None


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    answers: list[dict[str, Any]]


def evaluate(run: StoredRun, options: Options, report: Report) -> Evaluation:
    wanted, metrics = options.wanted, list(map(Metric.load, options.metrics))
    export = options.export and Export.find(options.export, options.llama_cpp)
    tasks = Tasks.find(options.tasks, wanted.limit) if options.tasks else None
    started = checked_spec(run, report, loads_base=True, loads_adapter=True)
    with tempfile.TemporaryDirectory(prefix="ft-eval-") as scratch:
        if (step := options.checkpoint) is None:
            trained, step = Trained.open(run, report), run.shipped_step
        else:
            trained = Trained.at_checkpoint(run, started, step, Path(scratch, "model"), report)
        has_only_tasks = tasks and not (wanted.data or run.recipe.data.eval or export or metrics)
        selection = None if has_only_tasks else select_rows(run, trained, wanted)
        evaluator = Evaluator(trained, selection, step, options.max_new_tokens, metrics, tasks, has_export=bool(export))
        if metrics and not evaluator.questions:
            raise UserError("--metric", "these rows have no questions to answer", "remove it")
        if wanted.system is not None and (own := _with_own_system(evaluator.questions, wanted.system)):
            report(Notice(f"{own:,} questions have a system prompt of their own, which `--system` does not replace."))
        outcomes: dict[str, Outcome] = {side: evaluator.run_on(side) for side in SIDES}
        if export:
            outcomes["export"] = evaluator.run_on_export(export)
    origin = trained.untuned.saved_adapter and f" with the adapter in {trained.untuned.saved_adapter}"
    summary = _figures(evaluator, outcomes) | {"base_model": run.recipe.model.name + (origin or "")}
    summary |= {"data": selection and selection.description, "rows": len(selection.indices) if selection else 0}
    summary |= {"answers": len(evaluator.questions), "checkpoint": options.checkpoint, "system": wanted.system}
    summary["exported"] = export and export.path.name
    answers = [_answer_line(question, index, outcomes) for index, question in enumerate(evaluator.questions)]
    name = _file_name(selection.name if selection else "tasks", summary)
    return Evaluation(summary | {"saved": _save(run, name, summary, answers, report)}, answers)


def _with_own_system(questions: list[Question], system: str) -> int:
    firsts = (each.prompt[0] for each in questions if isinstance(each.prompt, list))
    return sum(first["role"] in ("system", "developer") and first["content"] != system for first in firsts)


def _figures(evaluator: Evaluator, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    recipe, truths = evaluator.trained.recipe, evaluator.truths
    scores = {side: score_outcome(recipe, own, outcomes["base"], truths) for side, own in outcomes.items()}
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
