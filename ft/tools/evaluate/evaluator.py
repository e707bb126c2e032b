"""Puts one model to the rows: the base, the tuned one, or an export."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from ft.engine.core.events import Counted, Notice, Working
from ft.engine.core.task import Schema
from ft.engine.data.formats import Chat
from ft.engine.data.transcript import Transcript
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.generation.choices import Branch
from ft.engine.methods.episodes.play import Player
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.methods.user_code import UserCode
from ft.engine.model.consulted import check_unchanged
from ft.engine.model.modalities import trains_media
from ft.engine.model.modality import Tower
from ft.engine.model.model import Model
from ft.engine.model.teacher import Teacher, refuse_other_tokenizer
from ft.engine.train.job import inspect_teacher
from ft.errors import RunError, UserError
from ft.recipes.schema import Recipe, generation_settings, method_of
from ft.tools.constraints import constraint_for, schema_for
from ft.tools.evaluate.answers import Answer, Decoding, answer_all, answer_limits, read_answer
from ft.tools.evaluate.drift import DriftMeter
from ft.tools.evaluate.episodes import play_all
from ft.tools.evaluate.exported import Export, Runtime
from ft.tools.evaluate.fields import FieldMarker, wants_json
from ft.tools.evaluate.figures import Outcome, Repeats
from ft.tools.evaluate.intervals import numbered
from ft.tools.evaluate.likelihood import measure, measure_answers, total_values
from ft.tools.evaluate.marks import load_code, mark, missing_rewards, reward_marks
from ft.tools.evaluate.metric import Metric
from ft.tools.evaluate.questions import Question, make_questions, question_prompts
from ft.tools.evaluate.rows import Selection
from ft.tools.evaluate.tasks import Tasks
from ft.tools.generator import generating, plan_room
from ft.tools.options import SchemaOptions, Side
from ft.tools.trained import Trained

_GREEDY = Decoding()
_USUAL_SCHEMA = SchemaOptions()
_SHOWN_TOKENS = 16  # of an answer that is no label
_MOST_LABEL_TOKENS = 64  # of a tree of labels in which the base is also given a confidence


@dataclass
class Evaluator:
    """Without a `selection` there are only `tasks`. An outcome has each question's samples one after another."""

    trained: Trained
    selection: Selection | None
    step: int
    max_new_tokens: int | None = None
    metrics: list[Metric] = field(default_factory=list)
    tasks: Tasks | None = None
    decoding: Decoding = _GREEDY
    chooses_labels: bool = True
    has_export: bool = False  # whose runtime gives no whole distribution, so every side's loss is the cross-entropy
    options: SchemaOptions = _USUAL_SCHEMA
    drift_meter: DriftMeter | None = None
    questions: list[Question] = field(init=False)
    schema: Schema | None = field(init=False)  # that the answers are held to

    def __post_init__(self) -> None:
        trained = self.trained
        if trained.run and self.selection:
            check_unchanged(trained.run, trained.report)
        if self.has_export and self.recipe.grpo.has_tools:
            fix = "evaluate the run itself; for GGUF, name a type such as q8_0"
            raise UserError(str(self.recipe.output), "ft cannot play episodes with tools in an export's runtime", fix)
        self._has_teacher = bool(self.selection and method_of(self.recipe).has_teacher)
        self._prepare_questions()
        self._take_schema(trained)
        self.labels = self._labels_of(trained) if self.schema is None else []
        self.code = load_code(self.recipe, trained.report, trained.spec.media) if self.questions else UserCode()
        environment = self.code.toolbox and self.code.toolbox.has_environments
        if self.code.rewards:
            self.code.rewards.check(
                [Rollout.blank(x.where, x.original, environment or None) for x in self.questions[:1]]
            )
        for reward in self.code.reward_models:
            reward.model = reward.frozen.load(trained.hardware.device, trained.hardware)

    def for_other(self, other: Trained, selection: Selection | None) -> "Evaluator":
        """One for another model on the same rows, with the same rewards, tools and teacher.

        Each chooses among its own labels, or among the other's if it has none.
        """
        if self._has_teacher:
            try:
                refuse_other_tokenizer(other.base, self.trained.base, self.trained.name)
            except UserError:
                other.report(Notice(f"{other.name} has another tokenizer than the teacher."))
                self._has_teacher = False
        _ = self._teacher  # so that both have the one
        if self.code.toolbox:
            Transcript(other.renderer).check(max(self.code.toolbox.offered.values(), key=len))
        theirs = copy(self)
        theirs.trained = other
        theirs.selection = selection
        theirs._prepare_questions()
        theirs._take_schema(self.trained if other.task.schema is None else other)
        self.labels = self.labels or (self._labels_of(other) if self.schema is None else [])
        theirs.labels = (other.task.choices or self.labels) if self.labels else []
        return theirs

    def leave_out(self, places: Collection[str]) -> None:
        assert self.selection is not None
        indices = [index for index in self.selection.indices if self.selection.rows.where(index) not in places]
        self.selection = replace(self.selection, indices=indices)
        self.questions = [each for each in self.questions if each.where not in places]

    def _prepare_questions(self) -> None:
        trained = self.trained
        is_asked = self.selection and trained.base.head.writes_text
        self.questions = make_questions(self.selection, trained.renderer) if self.selection and is_asked else []
        self._limits = answer_limits(trained, self.questions, self.longest_answer) if self.questions else {}
        self._features: object = None

    def _take_schema(self, owner: Trained) -> None:
        """Under `--schema off`, or beside an export, all answers are free, and are still marked by the run's schema."""
        is_given = self.options.given_schema() is not None
        if is_given and self.has_export:
            raise UserError("--schema", "an export answers without a schema", "leave out either it or `--export`")
        is_wanted = is_given or (owner.task.schema is not None and self._wants_json)
        is_enforced = is_wanted and self.questions and not self.has_export
        self.schema = schema_for(owner, self.options) if is_enforced else None
        self._constraint = constraint_for(self.trained.renderer, self.schema)
        self._field_marker = FieldMarker(
            owner.task.schema if is_wanted and not is_given else self.schema, self.questions
        )

    @property
    def _wants_json(self) -> bool:
        """Rows to sample from have no answer, and a column that rewards read is not one."""
        return bool(self.questions) and (method_of(self.recipe).generates or wants_json(self.questions))

    def _labels_of(self, model: Trained) -> list[str]:
        """Its closed set of answers, if these rows have answers from it."""
        expected = {each.expected.answer.strip() if each.expected else "" for each in self.questions}
        labels = model.task.choices if self.chooses_labels and all(expected) else []
        return labels if expected & set(map(str.strip, labels)) else []

    @property
    def recipe(self) -> Recipe:
        assert self.selection is not None
        return self.selection.recipe

    @property
    def longest_answer(self) -> int | None:
        settings = generation_settings(self.recipe)
        return self.max_new_tokens or (settings.max_new_tokens if settings else None)

    @cached_property
    def _teacher(self) -> Teacher | None:
        if not self._has_teacher:
            return None
        trained = self.trained
        settings = self.recipe.distill
        try:
            teacher = None if self.has_export else inspect_teacher(self.recipe, trained.base, trained.report)
        except UserError as error:
            trained.report(Notice(f"The teacher cannot be used again: {error.problems[0].cause}."))
            teacher = None
        if not teacher:
            return None
        trained.report(Working(f"Loading the teacher {teacher.name}"))
        return Teacher(teacher.load(trained.hardware.device, trained.hardware), settings.beta, settings.temperature)

    @property
    def is_without_teacher(self) -> bool:
        return method_of(self.recipe).has_teacher and not self._teacher

    @property
    def missing_rewards(self) -> list[str]:
        return missing_rewards(self.recipe) if self.questions else []

    @property
    def _repeats(self) -> Repeats:
        if not (selection := self.selection):
            return Repeats()
        of_rows = selection.rows.column("prompts")[selection.indices].tolist()
        return Repeats(numbered(of_rows), numbered(question_prompts(selection, self.questions)))

    @property
    def truths(self) -> list[str]:
        """Each question's label, if this is a classification."""
        return [each.expected.answer.strip() for each in self.questions if each.expected and self.labels]

    @property
    def _asked(self) -> list[Question]:
        """Each question, once for each of its samples."""
        return [each for each in self.questions for _ in range(self.decoding.samples)]

    def run_on(self, side: Side) -> Outcome:
        try:
            outcome = self._in_ft(side)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("The device ran out of memory. Free some, or lower `--max-new-tokens`.") from None
        free_memory(torch.device(self.trained.hardware.device))  # the next model needs the room
        return self.marked(outcome)

    def run_on_export(self, export: Export) -> Outcome:
        trained, selection = self.trained, self.selection
        assert selection is not None
        longest = max(self._longest, int(selection.rows.longest[selection.indices].max()))
        trained.report(Working(f"Starting {export.path.name}"))
        trusts = trained.spec.weights.trust_remote_code
        with export.running(
            longest, trained.hardware.device, trust_remote_code=trusts, media=trained.spec.media
        ) as runtime:
            likelihoods = None if self._has_no_loss else measure(runtime.totals, selection, trained)
            answers = [self._exported_answer(runtime, number, each) for number, each in enumerate(self.questions)]
        return self.marked(Outcome(likelihoods, answers))

    @property
    def _has_no_loss(self) -> bool:
        """The rows have no answers, or llama.cpp may be asked, which cannot score tokens after an attachment."""
        return method_of(self.recipe).generates or (self.has_export and bool(self.trained.spec.media))

    def _keep_features(self, tower: Tower) -> None:
        """An attachment is met more than once. If no adapter reaches the tower, both models share what it made."""
        recipe = self.recipe
        may_differ = trains_media(recipe) or (recipe.lora and (recipe.lora.start_from or recipe.lora.modules_to_save))
        if may_differ or self._features is None:
            self._features = tower.new_cache(1)
        tower.use_cache(self._features)

    @property
    def _longest(self) -> int:
        return max((len(each.tokens) + self._limits[each.tokens.tobytes()] for each in self.questions), default=0)

    @torch.no_grad()
    def _in_ft(self, side: Side) -> Outcome:
        trained = self.trained
        if self.drift_meter and side == "tuned":
            self.drift_meter.prepare(trained)
        model = trained.load(side)
        outcome = Outcome()
        if self.tasks:
            trained.report(Working("Running the tasks"))
            outcome = Outcome(tasks=self.tasks(model, trained.base.tokenizer))
        if self.selection:
            self._keep_features(model.tower)
        with model.using(trained.fastest_route(model)):
            if self.drift_meter:
                outcome = replace(outcome, drift=self.drift_meter.measure(trained, side, model))
            if not self.selection:
                return outcome
            if not self._has_no_loss:
                totals_of = partial(total_values, model, teacher=self._teacher)
                outcome = replace(outcome, likelihoods=measure(totals_of, self.selection, trained))
            outcome = self._answered(model, outcome, side) if self.questions else outcome
            if self._has_no_loss and (teacher := self._teacher):
                pairs = zip(self.questions, outcome.answers[:: self.decoding.samples], strict=True)
                examples = [teacher.readable(question.tokens, answer.tokens) for question, answer in pairs]
                outcome = replace(outcome, likelihoods=measure_answers(model, teacher, examples))
        return outcome

    def _answered(self, model: Model, outcome: Outcome, side: Side) -> Outcome:
        trained = self.trained
        if toolbox := self.code.toolbox:
            limit = self.max_new_tokens or self.recipe.grpo.max_new_tokens
            with generating(model, plan_room(trained)) as generator:
                player = Player(toolbox, Transcript(trained.renderer), self.recipe.grpo, generator.room.longest)
                rewards = self.code.rewards
                answers = play_all(trained, generator, player, rewards, self._asked, self.decoding, limit, self.step)
            return replace(outcome, answers=answers)
        choices = [trained.renderer.choice_tokens(each.sample, self.labels) for each in self.questions if self.labels]
        distinct = list({id(own): own for own in choices}.values())
        size = max((Branch.of(own).size for own in distinct), default=0)
        limits = self._limits_for_labels(distinct)
        # An untrained model spreads its probability over all labels, so their sum takes longer than the winner.
        wants_confidence = side == "tuned" or size <= _MOST_LABEL_TOKENS
        answers = []
        labels: list[tuple[str, float | None]] = []
        with generating(model, plan_room(trained, self._longest + size)) as generator:
            # The search finds a batch's prompts still in the cache.
            rows = max(1, generator.room.lanes // self.decoding.samples) if choices else len(self.questions)
            for start in range(0, len(self.questions), rows):
                batch = dict(enumerate(self.questions[start : start + rows], start))
                count = partial(self._count, start)
                answers += answer_all(trained, generator, batch, limits, self.decoding, count, self._constraint)
                if choices:
                    asked = [(each.tokens, choices[at]) for at, each in batch.items()]
                    for chosen in generator.choose(asked, wants_confidence=wants_confidence):
                        confidence = chosen.confidence if wants_confidence else None
                        labels.append((self.labels[chosen.answer].strip(), confidence))
        return replace(outcome, answers=answers, labels=labels)

    def _limits_for_labels(self, choices: list[list[list[int]]]) -> dict[bytes, int]:
        """An answer that is longer than every label is wrong, unless it reasons or the user's code judges it."""
        reasons = any(each.expected and each.expected.reasoning for each in self.questions)
        if not choices or reasons or self.longest_answer or self.metrics:
            return self._limits
        longest = max(_SHOWN_TOKENS, *(len(tokens) for own in choices for tokens in own))
        return {prompt: min(limit, longest) for prompt, limit in self._limits.items()}

    def _count(self, before: int, done: int) -> None:
        self.trained.report(Counted("Answering", before + done, len(self.questions)))

    def _exported_answer(self, runtime: Runtime, number: int, question: Question) -> Answer:
        trained, prompt = self.trained, question.whole_prompt
        trained.report(Counted("Asking the export", number, len(self.questions)))
        if isinstance(prompt, list):
            prompt = trained.renderer.in_dialect(Chat(prompt, question.tools, len(prompt))).messages
            prompt = prompt[1:] if prompt[0] == {"role": "system", "content": trained.task.system} else prompt
        tokens, has_ended = runtime.answer(prompt, question.tools, self._limits[question.tokens.tobytes()])
        # A runtime may leave out the token that it stopped at.
        return read_answer(
            trained,
            question,
            tokens
            + trained.renderer.stop_tokens[:1] * (has_ended and not {*tokens[-1:]} & {*trained.renderer.stop_tokens}),
        )

    def marked(self, outcome: Outcome) -> Outcome:
        questions = self._asked
        answers = outcome.answers
        columns = [list(map(mark, questions, answers))]
        columns.append(list(map(self._field_marker, questions, (each.response for each in answers))))
        if outcome.labels:
            hits = [label == truth for (label, _), truth in zip(outcome.labels, self.truths, strict=True)]
            columns.append([{"label_accuracy": hit} for hit in hits for _ in range(self.decoding.samples)])
        if (rewards := self.code.rewards) and not self.code.toolbox:
            renderer = self.trained.renderer
            pairs = zip(questions, answers, strict=True)
            rollouts = [Rollout.of(renderer, x.where, x.original, x.tokens, own.tokens) for x, own in pairs]
            columns.append(reward_marks(rewards, rollouts, self.step))
        wholes = dict(outcome.tasks)
        for metric in self.metrics if questions else ():
            marks, whole = metric(questions, [each.response.text for each in answers])
            columns.append(marks)
            wholes |= {name: (value, None) for name, value in whole.items()}
        merged = [{name: x for own in row for name, x in own.items()} for row in zip(*columns, strict=True)]
        return replace(outcome, marks=merged, tasks=wholes, repeats=self._repeats)
