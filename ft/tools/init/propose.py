"""From the data and the machine to a recipe. It is tried on the data, so that what is written runs as it is."""

from dataclasses import dataclass
from pathlib import Path

from ft.backends.hardware import Hardware
from ft.engine.core.events import Event, Notice, Report, Working
from ft.engine.data.corpus import Corpus
from ft.engine.data.model_written import PASSAGE, is_from_synth
from ft.engine.data.names import fold
from ft.engine.data.row_weights import IGNORE_WEIGHTS
from ft.engine.data.template import USE_CHATML
from ft.engine.data.turns import TURN_THINKING_ON
from ft.engine.model.base import Base, inspect_recipe
from ft.engine.model.hub import is_offline
from ft.engine.model.origin import resolve_origin
from ft.engine.train.job import inspect_teacher, load_corpus
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.methods import MethodBlocks
from ft.recipes.rates import ModelSize, usual_rate
from ft.recipes.schema import Lora, Recipe, Train
from ft.tools.init import rules
from ft.tools.init.models import KNOWN_MODELS, fits
from ft.tools.init.sheet import Sheet
from ft.tools.init.survey import Survey
from ft.tools.init.task import Task

PLAIN_TEMPLATE = Path(__file__).with_name("plain.jinja")
_LONGEST_LIST_OF_LABELS = 200  # characters; every step and every later question pays for them
_TEXT_PIECE_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 2048}
_PICTURE_EDGE = {"cpu": 512, "mps": 512, "cuda": 1024}
_MOST_BAD_ROWS = 0.1  # with more, the file is more likely misread than flawed
_CHARACTERS_PER_TOKEN = 4


@dataclass
class Proposal:
    """The sheet's paths are absolute until it is written."""

    survey: Survey
    task: Task
    model: str
    hardware: Hardware
    report: Report
    teacher: str | None = None

    def __post_init__(self) -> None:
        self.sheet = Sheet()
        self.template: str | None = None

    @property
    def about(self) -> str:
        task, rows = self.task, f"{self.survey.rows:,} row{'s' * (self.survey.rows != 1)}"
        if isinstance(fields := task.columns.get("completion"), list):
            return f"Extraction: {rows}, {len(fields)} fields."
        if task.labels:
            return f"Classification: {rows}, {len(task.labels):,} labels."
        return f"{'Plain text' if task.is_text else task.method.rows.description}: {rows}."

    def make(self) -> Sheet:
        self._put_task()
        base = self._inspect()
        size = base.size if base else KNOWN_MODELS.get(self.model)
        rows = self.survey.rows
        row_tokens = sum(each.characters for each in self.survey.columns.values()) / rows / _CHARACTERS_PER_TOKEN
        if self.task.is_text:
            length = min(_TEXT_PIECE_TOKENS[self.hardware.device], base.context if base else 1024)
            self.sheet.put("data.max_length", length, "longer text is split into pieces, and none is lost")
        if base:
            if self.task.method.generates:
                self.sheet.put(
                    f"{self.task.method}.max_new_tokens",
                    min(256, base.context // 4),
                    "a sampled answer is cut off here",
                )
            tokens = (corpus := self._with_thinking_as_in_the_data(base)).train.tokens
            if not corpus.entries:
                self.sheet.entries.pop("model.max_image_pixels", None)
            self._check_teacher(base)
            rows, row_tokens = len(tokens), float(tokens.mean())
        if size and not fits(size.parameters, self.hardware) and not (base and base.is_quantized):
            self.sheet.put("model.quantize", "4bit", "the weights would not leave room to train otherwise")
            if "bitsandbytes" not in self.hardware.installed:
                self.report(Notice("This model only fits here in 4 bits. Before the run: pip install bitsandbytes"))
        self._put_training(rows, max(1.0, row_tokens), size)
        return self.sheet

    def _put_task(self) -> None:
        sheet, task = self.sheet, self.task
        sheet.put("model.name", self.model)
        if self.survey.has_pictures:
            pixels = _PICTURE_EDGE[self.hardware.device]
            sheet.put(
                "model.max_image_pixels", pixels**2, f"{pixels} x {pixels}; small print needs more, and takes longer"
            )
        sheet.put("method", task.method.name)
        sheet.put("data.train", self.survey.path)
        if task.columns:
            sheet.put("data.columns", task.columns, f"not used: {', '.join(task.unused)}" * bool(task.unused))
        else:
            sheet.put("data.columns", None, f"The columns are detected: {task.reading}")
        listed = ", ".join(task.labels)
        has_own_system = "system <-" in task.reading
        if task.labels and len(listed) <= _LONGEST_LIST_OF_LABELS and not has_own_system:
            sheet.put("data.system", f"Answer with exactly one of: {listed}")
        if task.method.needs_rewards:
            self._put_reward()
        if task.method.has_teacher:
            sheet.put("distill.teacher", self.teacher)
        if task.method.has_teacher and task.method.generates:
            sheet.put("distill.on_policy", True, "the rows have no answers, so the student writes its own")

    def _put_reward(self) -> None:
        if (answer := self.task.reference) is None:
            point = "The rows have no answers to compare with; name a reward under `grpo.rewards`"
            self.sheet.open_points.append(point)
            self.sheet.put("grpo.rewards", [], "a judge, a reward model, or your own, as rewards.py:function")
            self.report(Notice(f"{point}."))
            return
        column = self.survey.columns[answer]
        name = "final_number" if column.ending_in_digits == column.filled else "exact_match"
        self.sheet.put(
            "grpo.rewards", [{"name": name, "args": {"column": answer}}], "or your own, as rewards.py:function"
        )

    def _put_training(self, rows: int, row_tokens: float, model: ModelSize | None) -> None:
        sheet, method = self.sheet, self.task.method
        sampling = getattr(MethodBlocks(), method.name) if method.generates else None
        sampled = sampling.generations * sampling.max_new_tokens if sampling else 0
        if share := rules.held_out_share(rows, row_tokens + sampled, self.hardware.device):
            held_out = max(1, round(share * rows))
            sheet.put("data.eval", share, f"holds out {held_out:,} row{'s' * (held_out > 1)} for `ft eval`")
            rows -= held_out
        if share and is_from_synth(self.survey.columns):
            self._put_passages()
        size = rules.batch_size(method, rows, row_tokens, len(self.task.labels))
        epochs = rules.epochs(rows, size, len(self.task.labels))
        sheet.put("train.epochs", epochs, f"{epochs * -(-rows // size):,} steps; `max_steps: N` wins over this")
        sheet.put("train.batch_size", size, "rows in a step; ft splits them to fit the memory")
        for key, value in rules.winning_keys(method).items():
            sheet.put(f"train.{key}", value, f"learns sooner than the default, {Train.model_fields[key].default}")
        if model:  # else the run works out the same rate, once it can read the model's config
            rate = usual_rate(method, model, Lora())
            sheet.put("train.learning_rate", rate, "suits LoRA on this model")

    def _put_passages(self) -> None:
        """Questions on one passage give each other's answers away."""
        name = next(name for name in self.survey.columns if fold(name) == PASSAGE)
        if not self.survey.columns[name].varies:
            self.sheet.put("data.eval", None, "All rows are on one passage, so none can be held out")
            return
        self.sheet.put("data.group_by", name, "whole passages are held out; to learn them all, remove `eval`")
        self.sheet.put("train.ship", "last", "the loss on passages that it never sees cannot choose the weights")

    def _recipe(self) -> Recipe:
        return resolve_origin(load_recipe(self.sheet.values()), self.report)

    def _inspect(self) -> Base | None:
        self.report(Working(f"Reading the config and tokenizer of {self.model}"))
        try:
            base = self._base()
        except UserError as error:
            if not is_offline(self.model, None):
                raise UserError("--model", error.problems[0].cause, error.problems[0].fix) from None
            self.report(Notice(f"{self.model} cannot be reached, so the recipe is not tried. `ft check` will try it."))
            return None
        if base.tokenizer.chat_template or self.task.is_text or self.task.is_tokenized:
            return base
        # Not chatml, whose markers may be new to such a model, and are slow to learn.
        return self._with_template(str(PLAIN_TEMPLATE), "the model has no chat template of its own")

    def _check_teacher(self, base: Base) -> None:
        if self.teacher and not is_offline(self.teacher, None):
            try:
                inspect_teacher(self._recipe(), base, self.report)
            except UserError as error:
                raise UserError("--teacher", error.problems[0].cause, error.problems[0].fix) from None

    def _with_template(self, template: str, reason: str) -> Base:
        self.template = template
        self.sheet.put("model.chat_template", template, reason)
        return self._base()

    def _base(self) -> Base:
        return inspect_recipe(self._recipe())

    def _with_thinking_as_in_the_data(self, base: Base) -> Corpus:
        """Tries the recipe. If the template has a switch for reasoning, that is set to suit the rows."""
        corpus, notices = self._try_on_the_data(base)
        template = corpus.template
        has_switch = (
            template and "enable_thinking" in template.source and "model.template_args" not in self.sheet.entries
        )
        if template and has_switch and template.opens_a_thought:
            self.sheet.put("model.template_args", {"enable_thinking": False}, "the rows hold no reasoning")
            corpus, notices = self._try_on_the_data(base)
        for notice in notices:
            self.report(notice)
        return corpus

    def _try_on_the_data(self, base: Base) -> tuple[Corpus, list[Notice]]:
        """What would stop the run is allowed for in the recipe, and said. What cannot be is the user's to mend."""
        entries = self.sheet.entries
        first_error = None
        may_think = "enable_thinking" in str(base.tokenizer.chat_template)
        while True:
            try:
                corpus, notices = self._load(base)
                break
            except UserError as error:
                lacks_a_place = any(USE_CHATML in each.fix for each in error.problems)
                if lacks_a_place and "data.system" in entries:
                    del entries["data.system"]  # the model's own template is worth more than our list of labels
                elif lacks_a_place and self.template != "chatml":
                    base = self._with_template("chatml", "it has a place for all that the rows hold, such as tools")
                elif may_think and any(TURN_THINKING_ON in each.fix for each in error.problems):
                    may_think = False
                    self.sheet.put("model.template_args", {"enable_thinking": True}, "the rows hold reasoning")
                elif IGNORE_WEIGHTS in str(error) and "data.row_weights" not in entries:
                    self.sheet.put(
                        "data.row_weights", "ignore", "ft follows no row's weight or margin: all count alike"
                    )
                elif "`data.overflow`" in str(error) and "data.overflow" not in entries:
                    self.sheet.put("data.overflow", "drop", "some rows are longer than the model's context")
                elif "`data.bad_rows: skip`" in str(error) and "data.bad_rows" not in entries:
                    first_error = error
                    self.sheet.put("data.bad_rows", "skip", "some rows cannot be used; `ft check` names them")
                else:
                    raise first_error or error from None
        found = corpus.train.parts[0].report
        if first_error and found.skipped > max(1, _MOST_BAD_ROWS * found.read):
            raise first_error
        return corpus, notices

    def _load(self, base: Base) -> tuple[Corpus, list[Notice]]:
        recipe, notices = self._recipe(), []

        def report(event: Event) -> None:
            notices.append(event) if isinstance(event, Notice) else self.report(event)

        return load_corpus(recipe, base, report), notices
