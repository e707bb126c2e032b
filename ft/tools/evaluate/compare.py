"""`ft eval`: a model beside its base, or beside another model, on the same rows."""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.data.media import attachments_of, previews
from ft.engine.model.modalities import media_needed
from ft.engine.model.origin import checked_spec
from ft.engine.store.cache import digest
from ft.engine.store.prompts import distinct, is_among
from ft.engine.store.run import StoredRun
from ft.engine.store.sweep import SweepFolder
from ft.errors import UserError
from ft.recipes.schema import generation_settings
from ft.tools.evaluate import sampled, shown
from ft.tools.evaluate.against import select_for_both
from ft.tools.evaluate.answers import Answer, Decoding
from ft.tools.evaluate.drift import DriftMeter, is_base_of, no_drift
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.evaluate.exported import Export
from ft.tools.evaluate.figures import Outcome, all_figures, between_equals, pair_changes
from ft.tools.evaluate.marks import Marks
from ft.tools.evaluate.metric import load_metrics
from ft.tools.evaluate.questions import Question
from ft.tools.evaluate.reading import read_rows, recipe_to_read
from ft.tools.evaluate.remote import remote_outcome
from ft.tools.evaluate.rows import Selection, select_rows
from ft.tools.evaluate.saved import save
from ft.tools.evaluate.tasks import Tasks
from ft.tools.options import EvalOptions
from ft.tools.remote.client import RemoteModel
from ft.tools.stored import Named
from ft.tools.trained import Trained

# Evaluations that differ in one of these are saved side by side.
_KEPT_APART_BY = {"checkpoint", "system", "samples", "temperature", "seed"}


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    answers: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.summary))


def evaluate(model: Named, options: EvalOptions, report: Report, against: Named | None = None) -> Evaluation:
    """Only a run has a base to compare with, and a folder to save the answers in."""
    remote = None if options.url is None else RemoteModel(options.against, options, report)
    with tempfile.TemporaryDirectory(prefix="ft-eval-") as scratch:
        trained = _open(model, options, Path(scratch, "model"), report, loads_base=not options.against)
        for name in ("tasks", "metric", "export", "samples"):
            if getattr(options, name):
                trained.require_text(f"`--{name}`")
        export = options.export and Export.find(options.export, options.llama_cpp)
        tuned, other = _evaluators(trained, Trained.open(against, report) if against else None, options)
        outcomes: dict[str, Outcome] = {}
        if remote:
            outcomes["base"] = remote_outcome(remote, tuned)
        elif other or trained.run:
            outcomes["base"] = other.run_on("tuned") if other else tuned.run_on("base")
        if other and is_base_of(other.trained, trained):
            outcomes["base"] = replace(outcomes["base"], drift=no_drift())
        outcomes["tuned"] = tuned.run_on("tuned")
        if export:
            outcomes["export"] = tuned.run_on_export(export)
    needed = sampled.pass_marks(outcomes.values(), tuned.code.rewards) if options.samples else {}
    if options.samples:
        outcomes = {side: sampled.by_question(each, options.samples, needed) for side, each in outcomes.items()}
        if not needed:
            report(Notice("These rows have no expected answer, so there is no pass@k. A `--metric` can give one."))
    answers = [_answer_line(question, index, outcomes) for index, question in enumerate(tuned.questions)]
    other_name = remote.name if remote else other and other.trained.name
    summary = {
        "base": None,
        **all_figures(tuned.selection.recipe if tuned.selection else None, outcomes, tuned.truths),
        "base_model": other_name or (trained.run and _base_name(trained.run, trained)),
        "against": other_name,
        "remote_tokens": remote and remote.tokens,
        **_about_rows(tuned, options),
        "answers": len(tuned.questions),
        "changes": _changes(tuned.selection, outcomes, answers),
        "checkpoint": options.checkpoint,
        "system": options.system,
        "schema": _schema_used(tuned, options),
        "exported": export and export.path.name,
        "samples": options.samples,
        "temperature": tuned.decoding.temperature,
        "passes_by": list(needed) or None,
    }
    if other:
        summary["differences"]["tuned"] = between_equals(summary)
    return Evaluation(summary | {"saved": _save(tuned, other, options, summary, answers)}, answers)


def _open(model: Named, options: EvalOptions, scratch: Path, report: Report, *, loads_base: bool) -> Trained:
    if isinstance(model, StoredRun):
        started = checked_spec(model, report, loads_base=loads_base, loads_adapter=loads_base)
        return Trained.at(model, started, options.checkpoint, scratch, report)
    return Trained.open(model, report)


def _evaluators(trained: Trained, other: Trained | None, options: EvalOptions) -> tuple[Evaluator, Evaluator | None]:
    """The rows, rewards and teacher are those of the owner: the model, or `other` if only that is a run."""
    is_own = bool(trained.run or not (other and other.run))
    owner, guest = (trained, other) if is_own or not other else (other, trained)
    if not owner.run and options.data:
        owner = _with_media(owner, media_needed(recipe_to_read(owner, options.data), owner.base.config))
    if guest:
        guest = _with_media(guest, owner.spec.media)
        _refuse_other_head(owner, guest)
    run = owner.run
    metrics = load_metrics(options.metric)
    tasks = Tasks.find(options.tasks, options.limit) if options.tasks else None
    needs_rows = not tasks or options.data or (run and run.recipe.data.eval) or options.export or metrics
    selection = theirs = None
    if needs_rows:
        selection, theirs = select_for_both(owner, guest, options) if guest else (select_rows(owner, options), None)
    step = (run.shipped_step if run else 0) if options.checkpoint is None else options.checkpoint
    decoding = _decoding(selection, options)
    lead = Evaluator(
        owner,
        selection,
        step,
        options.max_new_tokens,
        metrics,
        tasks,
        decoding,
        has_export=bool(options.export),
        options=options,
        drift_meter=DriftMeter(),
    )
    _check_questions(lead, options)
    if not guest:
        return lead, None
    follower = lead.for_other(guest, theirs)
    return (lead, follower) if is_own else (follower, lead)


def _with_media(trained: Trained, media: tuple[str, ...]) -> Trained:
    return trained.with_media(media) if media else trained


def _refuse_other_head(one: Trained, other: Trained) -> None:
    if one.base.head.name != other.base.head.name:
        odd = other if one.base.head.writes_text else one
        raise UserError("--against", f"{odd.name} is {odd.base.head.description}", "compare two models of one kind")


def _decoding(selection: Selection | None, options: EvalOptions) -> Decoding:
    """Samples are drawn at the temperature that the run sampled at, or else at 1."""
    if not options.samples:
        return Decoding()
    settings = generation_settings(selection.recipe) if selection else None
    usual = settings.temperature if settings else 1.0
    return Decoding(options.samples, usual if options.temperature is None else options.temperature, options.seed)


def _check_questions(evaluator: Evaluator, options: EvalOptions) -> None:
    questions = evaluator.questions
    for name in ("metric", "samples"):
        if getattr(options, name) and not questions:
            raise UserError(f"--{name}", "these rows have no questions to answer", "remove it")
    for metric in evaluator.metrics:
        metric.check(questions[0])
    if options.system is not None:
        firsts = (each.prompt[0] for each in questions if isinstance(each.prompt, list))
        if own := sum(x["role"] in ("system", "developer") and x["content"] != options.system for x in firsts):
            text = f"{own:,} questions have a system prompt of their own, which `--system` does not replace."
            evaluator.trained.report(Notice(text))


def _schema_used(tuned: Evaluator, options: EvalOptions) -> str | None:
    """`own`, `given`, or `off` if the model has one that was not applied."""
    if tuned.schema is None:
        is_off = options.schema == "off" or tuned.has_export
        return "off" if is_off and tuned.trained.task.schema is not None else None
    return "own" if options.schema == "auto" else "given"


def _base_name(run: StoredRun, trained: Trained) -> str:
    adapter = trained.untuned.saved_adapter
    return run.spec.weights.name + (f" with the adapter in {adapter}" if adapter else "")


def _about_rows(tuned: Evaluator, options: EvalOptions) -> dict[str, Any]:
    if not (selection := tuned.selection):
        return {"data": None, "rows": 0, "trained_rows": 0, "is_held_out": None, "chosen_by": None}
    read = selection.read
    return {
        "data": read.description + " (held out)" * bool(read.is_share and selection.is_held_out),
        "rows": len(selection.indices),
        "trained_rows": selection.trained_rows,
        "trained_turns": len(selection.trained_turns),
        "is_held_out": selection.is_held_out,
        "chosen_by": _chosen_by(tuned.trained, selection, options),
        "missing_rewards": len(tuned.missing_rewards),
        "without_teacher": tuned.is_without_teacher,
    }


def _chosen_by(trained: Trained, selection: Selection, options: EvalOptions) -> dict[str, Any] | None:
    """How many of the scored rows took part in choosing this model, among a sweep's trials or a run's steps."""
    if not (run := trained.run) or options.checkpoint is not None:
        return None
    sweep = SweepFolder(run.path.parent).record()
    is_best_trial = sweep is not None and sweep.best == run.path.name
    is_earlier_step = run.is_finished and run.shipped_step < run.record["steps"]
    if not (is_best_trial or is_earlier_step):
        return None
    count = len(selection.indices)
    if options.data:
        choosers = trained.prompts.held_out
        with suppress(UserError):  # they are gone
            silent = replace(trained, report=lambda event: None)
            choosers = distinct(choosers, read_rows(silent, EvalOptions()).rows.column("prompts"))
        count = int(is_among(selection.rows.column("prompts")[selection.indices], choosers).sum())
    return {"rows": count, "among": "trials" if is_best_trial else "steps"} if count else None


def _changes(
    selection: Selection | None, outcomes: dict[str, Outcome], answers: list[dict[str, Any]]
) -> dict[str, list[str]] | None:
    """The places of the rows that got better and worse: by their answers, or else by the order of a pair."""
    if not selection or "base" not in outcomes:
        return None
    by_pair = pair_changes(selection.recipe, outcomes["tuned"], outcomes["base"])
    gains = {selection.rows.where(index): gain for index, gain in zip(selection.indices, by_pair, strict=False) if gain}
    changed = [(line["where"], gain) for line in answers if (gain := shown.gain(line))]
    answered = {where for where, _ in changed}
    changed += [(where, gain) for where, gain in gains.items() if where not in answered]
    return {
        "better": list(dict.fromkeys(where for where, gain in changed if gain > 0)),
        "worse": list(dict.fromkeys(where for where, gain in changed if gain < 0)),
    }


def _answer_line(question: Question, index: int, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    def of(own: Outcome) -> dict[str, Any]:
        label = dict(zip(("label", "confidence"), own.labels[index], strict=True)) if own.labels else {}
        samples = {"samples": [_written(*each) for each in own.samples[index]]} if own.samples else {}
        return _written(own.answers[index], own.marks[index]) | label | samples

    sides = {side: of(own) for side, own in outcomes.items()}
    attached = previews(attachments_of(question.whole_prompt))
    expected = question.expected and question.expected.answer
    return {"where": question.where, "prompt": question.prompt, **attached, "expected": expected, **sides}


def _written(answer: Answer, marks: Marks) -> dict[str, Any]:
    reasoning = {"reasoning": answer.response.reasoning} if answer.response.reasoning else {}
    episode = {"messages": answer.messages} if answer.messages else {}
    return {"answer": answer.response.answer, **reasoning, **marks, **episode}


def _save(
    tuned: Evaluator, other: Evaluator | None, options: EvalOptions, summary: dict[str, Any], answers: list[Any]
) -> str | None:
    if not (run := tuned.trained.run):
        return None
    selection = tuned.selection
    name = selection.read.name if selection else "tasks"
    if selection and selection.is_limited:
        name += f"-{len(selection.indices)}"
    identity: dict[str, Any] = {
        "rows": [name, selection.read.identity if selection else options.tasks],
        "export": options.export and str(options.export.resolve()),
        "against": other.trained.place if other else options.url and digest(options.url, options.against),
        **options.model_dump(include=_KEPT_APART_BY),
        **({} if options.schema == "auto" else {"schema": options.schema}),
    }
    if tuned.missing_rewards:
        identity["missing_rewards"] = tuned.missing_rewards
    names = [name, f"{selection.read.folder}-{name}"] if selection and selection.read.folder else [name]
    return save(run, names, identity, summary, answers, tuned.trained.report)
