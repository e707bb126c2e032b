"""All that can be known of a job before its weights are loaded."""

import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ft.backends.attention import AttentionNeeds
from ft.backends.hardware import Hardware
from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.facts import DataFacts, FrozenFacts, ModelFacts
from ft.engine.core.plan import Plan
from ft.engine.core.process_group import SINGLE_PROCESS, ProcessGroup
from ft.engine.core.task import Spelling, Task
from ft.engine.data import prefixes
from ft.engine.data.corpus import Corpus
from ft.engine.data.schedule import Schedule, make_step
from ft.engine.data.schema.fields import field_schemas
from ft.engine.data.split import NO_HISTORY, History
from ft.engine.data.task_schema import with_schema
from ft.engine.data.tasks import find_task
from ft.engine.data.transcript import Transcript
from ft.engine.device.detect import detect
from ft.engine.methods.episodes.play import reply_room
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.methods.retain import general_text
from ft.engine.methods.retain.retention import BLOCK_ROWS, Rotation
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.methods.user_code import UserCode
from ft.engine.model.adapter import adapter_size, check_adapter, target_counts
from ft.engine.model.base import Base, inspect_recipe
from ft.engine.model.consulted import learned_from, refuse_damaged
from ft.engine.model.contradictions import check_stated_keys
from ft.engine.model.freezing import frozen_size
from ft.engine.model.hub import cached_commit
from ft.engine.model.labels import Labels
from ft.engine.model.lineage import origin_of
from ft.engine.model.modalities import media_settings
from ft.engine.model.origin import resolve_origin
from ft.engine.model.published import format_name
from ft.engine.model.targets import expert_weights
from ft.engine.model.teacher import most_extra_tokens, refuse_other_tokenizer
from ft.engine.plan.attention import Timings
from ft.engine.plan.choose import Planner
from ft.engine.plan.frozen import Frozen
from ft.engine.plan.probe import ChildProbe
from ft.engine.store.folder import EPISODES, GENERAL_TEXT, RunFolder, StartFlags
from ft.engine.store.identity import learned
from ft.engine.store.prompts import PromptDigests
from ft.engine.store.run import StoredRun
from ft.engine.store.schema_files import with_exported_schema
from ft.engine.store.spec import ModelSpec, Unfrozen, WeightLayout
from ft.engine.train.arguments import warmup_steps
from ft.engine.train.common import NOTHING_IN_COMMON, Common
from ft.engine.train.criterion import Criterion
from ft.engine.train.evaluations import criterion_of, labels_to_measure, steps_between_evaluations
from ft.engine.train.history import history_of, prompts_of_model
from ft.engine.train.rate import with_rate
from ft.engine.train.requirements import check_requirements
from ft.engine.train.rows import read_corpus, sampled_tokens
from ft.engine.train.settings import with_started_values
from ft.errors import UserError
from ft.recipes.methods import TOKENS
from ft.recipes.schema import Recipe, generation_settings, learning_rate, method_of

_NO_FLAGS = StartFlags()
_SAMPLED_STEPS = 100
_STEPS_TO_FIND_TREES = 4
_MOST_SAMPLED_TOKENS = 1 << 17
_STEPS_TO_SIZE_RETENTION = 4
_Opened = tuple[Hardware, Base, Frozen | None, Corpus, UserCode]


@dataclass(frozen=True)
class _Started:
    """What an earlier start of the run has settled, or else its sweep."""

    run: StoredRun | None
    prompts: PromptDigests | None
    flags: StartFlags

    @property
    def layout(self) -> WeightLayout:
        return self.run.spec.layout if self.run else WeightLayout()

    @property
    def key(self) -> object:
        digests = self.prompts.held_out if self.prompts else None, self.flags.scored
        checksums = [None if each is None else zlib.crc32(each.tobytes()) for each in digests]
        return asdict(self.layout), self.run.record["split_by"] if self.run else self.flags.split_by, checksums

    def history(self, base: Base, report: Report) -> History:
        if self.run:
            return history_of(self.run, self.prompts, base, report)
        return History(
            prompts_of_model(base.spec, base, report), split_by=self.flags.split_by, scored=self.flags.scored
        )


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    base: Base
    corpus: Corpus
    schedule: Schedule
    planner: Planner
    provisional_plan: Plan
    code: UserCode
    process_group: ProcessGroup
    teacher: Frozen | None = None
    common: Common = NOTHING_IN_COMMON

    @property
    def weights_key(self) -> object:
        """Equal for jobs that load the same frozen weights."""
        base, settings = self.base, self.recipe.model.model_dump(include={"name", "revision", "quantize"})
        return settings, self.planner.needs.dtype, type(base.skeleton), base.media.kinds, base.storage

    @property
    def start_key(self) -> object:
        """Equal for jobs whose models compute the same before the first step."""
        return self.weights_key, _start_of(self.recipe), bool(self.recipe.lora)

    @property
    def teacher_shares_base(self) -> bool:
        is_whole = not (self.planner.memory.estimate.is_sharded or self.planner.streams_weights)
        return bool(self.teacher and is_whole and self.teacher.has_the_base_of(self.base))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What run.json stores in order to recognise this job on resuming."""
        commit = cached_commit(self.recipe.model.name, self.recipe.model.revision)
        keys = learned(self.recipe, commit)
        reward_models = [each.frozen.base.spec for each in self.code.reward_models]
        keys |= learned_from(self.teacher.base.spec if self.teacher else None, reward_models)
        digests = {"data": self.corpus.digest, "tokens": self.corpus.token_digest}
        return {"learned": keys, **digests, "planned_steps": len(self.schedule)}

    @property
    def more_files(self) -> list[str]:
        """Those that it writes into its folder, and not every run does."""
        return [EPISODES] * method_of(self.recipe).needs_rewards + [GENERAL_TEXT] * bool(self.recipe.train.retain)

    @cached_property
    def origin(self) -> dict[str, Any]:
        """What the run stands on. It reads all the weights, so only rank 0 asks."""
        return origin_of(self.base.spec)

    @cached_property
    def labels(self) -> Labels | None:
        return labels_to_measure(self.recipe, self.base, self.corpus.eval) if self.corpus.eval else None

    @cached_property
    def criterion(self) -> Criterion:
        return criterion_of(self.recipe, self.labels)

    @cached_property
    def eval_every(self) -> int | None:
        return steps_between_evaluations(self.recipe, self.schedule, self.corpus.eval) if self.corpus.eval else None

    @cached_property
    def rotation(self) -> Rotation:
        """Of the general text. It goes by the size of the first steps, as if prefixes were shared."""
        first = self.schedule.epoch(0)[:_STEPS_TO_SIZE_RETENTION]
        sizes = [_computed_tokens(self.recipe, self.schedule, indices, shares_prefixes=True) for indices in first]
        return Rotation.for_sizes(sum(sizes) // len(sizes), general_text.longest_row(self.base))

    @cached_property
    def targets(self) -> dict[str, dict[str, int]]:
        return target_counts(self.recipe.lora, self.base) if self.recipe.lora else {}

    def description(self) -> dict[str, str]:
        """What is learned, by topic."""
        recipe, rows, steps = self.recipe, self.corpus.train, len(self.schedule)
        train, lora, facts = recipe.train, recipe.lora, self.planner.model
        lines = {"model": f"{recipe.model.name} ({_size(self.base)})"}
        lines["method"] = f"{recipe.method}, every weight"
        if frozen := facts.frozen_parameters:
            lines["method"] = f"{recipe.method}, all but {frozen:,} frozen weights of {facts.parameters:,}"
        if lora:
            kind = " ".join(["rank-stabilised"] * lora.rslora + ["DoRA" if lora.dora else "LoRA"])
            origin = f", from {lora.start_from}" if lora.start_from else ""
            lines["method"] = f"{recipe.method}, {kind} with r={lora.r} and alpha={lora.alpha:g}{origin}"
        if facts.has_router:
            weight = f"has the weight {train.router_loss:g}" if train.router_loss else "is left out"
            lines["method"] += f"; the router's auxiliary loss {weight}"
        if lora:
            lines["targets"] = "\n".join(_matched(target, counts) for target, counts in self.targets.items())
        held_out = f"; {len(self.corpus.eval):,} rows to evaluate on" if self.corpus.eval else ""
        tokens, supervised = int(rows.tokens.sum()), int(rows.supervised.sum())
        share = f", {supervised / tokens:.0%} supervised" if supervised else ""
        lines["data"] = f"{len(rows):,} rows, {tokens:,} tokens{share}{held_out}"
        lines |= self.base.modality.description(self.corpus.entries)
        mappings = (mapping for part in self.corpus.parts for mapping in part.report.mappings)
        lines["columns"] = "\n".join(dict.fromkeys(mappings))
        if (schema := self.base.task.schema) is not None:
            source = Path(recipe.data.schema).name if recipe.data.names_schema else "inferred"
            lines["schema"] = f"{source}: {', '.join(field_schemas(schema)) or 'no named fields'}"
        if rewards := self.code.rewards:
            lines["rewards"] = f"{', '.join(rewards.names)}, on {recipe.grpo.generations} completions of each prompt"
        if toolbox := self.code.toolbox:
            names = dict.fromkeys(tool["function"]["name"] for tools in toolbox.offered.values() for tool in tools)
            lines["tools"] = f"{', '.join(names) or 'none'}; up to {recipe.grpo.max_turns} turns"
        if teacher := self.teacher:
            size = "on the same base, loaded once" if self.teacher_shares_base else _size(teacher.base)
            answers = "the student's own answers" if recipe.distill.on_policy else "the rows' answers"
            lines["teacher"] = f"{teacher.name} ({size}), on {answers}"
        if train.retain:
            written = BLOCK_ROWS * self.rotation.blocks_for(steps)
            lines["retain"] = f"weight {train.retain:g}; {self.rotation}, of {written} that the base writes"
        size = f"up to {train.batch_tokens:,} tokens" if train.batch_tokens else f"{train.batch_size} rows"
        floor = f" down to {train.min_learning_rate:g}" if train.min_learning_rate else ""
        rate = f"{learning_rate(recipe):g}, {train.scheduler}{floor}, warm-up {warmup_steps(recipe, steps)}"
        lines["steps"] = f"{steps:,} of {size}; learning rate {rate}"
        if train.optimizer != "adamw":
            lines["steps"] += f"; {train.optimizer}"
        if self.corpus.eval:
            when = f"every {self.eval_every:,} steps" if self.eval_every else "before the first step and after the last"
            lines["evaluation"] = f"{self.criterion}, {when}"
        return lines


@dataclass(frozen=True)
class Survey:
    """A job before it is planned for a machine."""

    recipe: Recipe
    hardware: Hardware
    base: Base
    corpus: Corpus
    schedule: Schedule
    code: UserCode
    teacher: Frozen | None
    model: ModelFacts
    data: DataFacts
    frozen: tuple[FrozenFacts, ...]

    def job(
        self, planner: Planner, process_group: ProcessGroup = SINGLE_PROCESS, common: Common = NOTHING_IN_COMMON
    ) -> Job:
        plan = process_group.on_each(planner.provisional)
        base = replace(self.base, is_unpacked=True) if planner.mesh.splits_layers else self.base
        known = self.recipe, base, self.corpus, self.schedule
        return Job(*known, planner, plan, self.code, process_group, self.teacher, common)


def prepare(
    recipe: Recipe,
    report: Report,
    process_group: ProcessGroup = SINGLE_PROCESS,
    flags: StartFlags = _NO_FLAGS,
    common: Common = NOTHING_IN_COMMON,
) -> Job:
    found = survey(recipe, report, process_group, flags, common)
    return found.job(planner_here(found, report, process_group), process_group, common)


def survey(
    recipe: Recipe,
    report: Report,
    process_group: ProcessGroup = SINGLE_PROCESS,
    flags: StartFlags = _NO_FLAGS,
    common: Common = NOTHING_IN_COMMON,
    elsewhere: Hardware | None = None,
) -> Survey:
    """`elsewhere` takes the place of this machine."""
    folder = RunFolder(Path(str(recipe.output)))
    started = None if flags.overwrite else process_group.on_main(lambda: _started_run(folder, recipe))
    stated = recipe.lora
    states_rate = recipe.train.learning_rate is not None
    recipe = process_group.on_each(lambda: resolve_origin(recipe, report, accept_changes=flags.accept_changes))
    if not flags.accept_changes:
        process_group.on_main(lambda: refuse_damaged(recipe))
    recipe = with_started_values(recipe, started, report) if started else recipe
    stored = process_group.on_main(lambda: PromptDigests.read(folder.path)) if started else None
    begun = _Started(started, stored, flags)
    opened = process_group.on_each(lambda: _open_once(recipe, begun, report, common, elsewhere))
    hardware, base, teacher, corpus, code = opened
    recipe = process_group.on_each(lambda: with_rate(recipe, base, report, is_stated=states_rate))
    if stated and base.spec.saved_adapter:
        process_group.on_each(lambda: check_stated_keys(stated, base, report, is_resumed=bool(started)))
    longest = corpus.longest(whole_rows=bool(method_of(recipe).rows.sides)) + sampled_tokens(recipe)
    longest += min(reply_room(recipe.grpo)[0], max(0, base.context - longest))
    if teacher:
        process_group.on_each(lambda: _check_teachers_context(teacher, base, corpus, longest))
    if recipe.train.retain:
        longest = max(longest, general_text.longest_row(base))
    frozen = [each.frozen.facts() for each in code.reward_models]
    frozen += [teacher.facts(is_shared=teacher.has_the_base_of(base))] if teacher else []
    schedule = Schedule(corpus.train, recipe.train)
    facts = base.facts()
    if recipe.lora:
        facts = replace(facts, adapter_parameters=adapter_size(recipe.lora, base))
    else:
        facts = replace(facts, frozen_parameters=process_group.on_each(lambda: frozen_size(base)))
    is_whole_run = len(schedule) <= _SAMPLED_STEPS and not recipe.train.retain  # whose rows are in no step
    largest_step = _largest_step(recipe, schedule)
    data = DataFacts(longest, largest_step, is_whole_run=is_whole_run, run_tokens=len(schedule) * largest_step)
    prefix, tree = _largest_tree(recipe, schedule)
    data = replace(data, shared_prefix=prefix, largest_tree=tree)
    if largest := max((each.footprint for each in corpus.entries), key=lambda x: x.values, default=None):
        data = replace(data, largest_attachment=largest.values, largest_attachment_tokens=largest.tokens)
    return Survey(recipe, hardware, base, corpus, schedule, code, teacher, facts, data, tuple(frozen))


def planner_here(found: Survey, report: Report, process_group: ProcessGroup = SINGLE_PROCESS) -> Planner:
    hardware = found.hardware
    probe = ChildProbe(hardware)
    # All processes must make one plan, so they plan for the one with the least memory, and share what probes find.
    if process_group.size > 1:
        machines = process_group.gather(replace(hardware, local_processes=process_group.local_size))
        hardware = min(machines, key=lambda each: each.free_memory)

    def probe_all(name: str, dtype: str) -> str | None:
        return process_group.first_problem(probe.for_use(name, dtype))

    def autotune(alternatives: tuple[str, ...], needs: AttentionNeeds, may_time: bool) -> Timings | str:
        if may_time:
            report(Working("Timing attention, which is done once for each card and shape of heads"))
        return process_group.on_main(lambda: probe.autotune(alternatives, needs, may_time))

    launched = process_group.size if process_group.size > 1 else None
    options = probe_all, autotune, launched, found.frozen
    return process_group.on_each(lambda: Planner(found.recipe, hardware, found.model, found.data, *options))


def load_corpus(
    recipe: Recipe, base: Base, report: Report, toolbox: Toolbox | None = None, history: History = NO_HISTORY
) -> Corpus:
    """Tokenizes the rows for this model. For a stored run's own split, see `corpus_of`."""
    offered = (toolbox or Toolbox(recipe.grpo, {})).offered if recipe.grpo.has_tools else None
    return read_corpus(recipe, base, report, history, offered)


def inspect_teacher(recipe: Recipe, base: Base, report: Report) -> Frozen:
    name, quantize = str(recipe.distill.teacher), recipe.distill.quantize
    teacher = Frozen.inspect("distill.teacher", name, recipe, report, quantize, head=TOKENS, media=base.spec.media)
    refuse_other_tokenizer(base, teacher.base, name)
    return teacher


def _check_teachers_context(teacher: Frozen, base: Base, corpus: Corpus, longest: int) -> None:
    longest += most_extra_tokens(base, teacher.base, corpus)
    if longest > teacher.base.context:
        cause = f"its context is {teacher.base.context:,} tokens, and a row can have {longest:,}"
        raise UserError("distill.teacher", cause, "lower `data.max_length`")


def _size(base: Base) -> str:
    how = "in" if base.stays_packed else "unpacked from"
    published = f"{how} {format_name(base.published)}" if base.published else None
    parameters = base.size.parameters
    return ", ".join(filter(None, [f"{parameters / 1e6:,.1f}M parameters", published, base.settings.quantize]))


def _matched(target: str, counts: dict[str, int]) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"{target}: {sum(counts.values())} modules" + (f" ({kinds})" if set(counts) - {target} else "")


def _start_of(recipe: Recipe) -> object:
    """The keys that decide the model before the first step."""
    return recipe.model.model_dump(), recipe.lora and recipe.lora.start_from, method_of(recipe).head


def _started_run(folder: RunFolder, recipe: Recipe) -> StoredRun | None:
    run = StoredRun.read(folder, recipe)
    if run and run.has_trained and recipe.model.trust_remote_code:  # its checkpoints can name code
        run.trust.require("model")
    return run if run and run.has_trained else None


def _open_once(
    recipe: Recipe, started: _Started, report: Report, common: Common, elsewhere: Hardware | None
) -> _Opened:
    """Takes what an earlier trial has opened, if they differ only in keys that reading does not depend on."""
    read = [recipe.model_dump(include={"method", "data", "grpo", "distill"}), recipe.train.seed, media_settings(recipe)]
    if any(source.stream for source in recipe.data.train):
        read.append(recipe.train.model_dump(include={"max_steps", "batch_size", "batch_tokens"}))
    key = _start_of(recipe), read, started.key, bool(recipe.lora), recipe.engine.device, recipe.trl.use_vllm
    is_new = []

    def open_anew() -> _Opened:
        is_new.append(True)
        return _open(recipe, started, report, elsewhere or detect(recipe.engine.device))

    hardware, base, teacher, corpus, code = common.once("opened", key, open_anew)
    if not is_new:
        base = replace(base, spec=replace(base.spec, adapter=recipe.lora or None, unfrozen=Unfrozen.of(recipe)))
        _check_against(recipe, hardware, base, report)
    return hardware, base, teacher, corpus, code


def _open(recipe: Recipe, started: _Started, report: Report, hardware: Hardware) -> _Opened:
    report(Working(f"Reading the config and tokenizer of {recipe.model.name}"))
    base = inspect_recipe(recipe, started.layout)
    _check_against(recipe, hardware, base, report)
    teacher = inspect_teacher(recipe, base, report) if method_of(recipe).has_teacher else None
    corpus, code = _read(recipe, base, started.history(base, report), report)
    base.modality.check(base.skeleton, corpus.entries)
    task = find_task(base.task, recipe, corpus, report)
    task = with_schema(task, recipe, corpus.train, base.renderer, _spelling_of(base.spec), report)
    return hardware, replace(base, spec=replace(base.spec, task=task)), teacher, corpus, code


def _spelling_of(spec: ModelSpec) -> Spelling:
    """How the model that a run starts from writes JSON, if ft has trained it."""
    folder = spec.saved_adapter or Path(spec.weights.name)
    if not folder.is_absolute():
        return Spelling()
    run = StoredRun.that_made(folder)
    task = ModelSpec.from_json(run.record["model"]).task if run else with_exported_schema(Task(), folder)
    return task.spelling


def _check_against(recipe: Recipe, hardware: Hardware, base: Base, report: Report) -> None:
    check_requirements(recipe, base, hardware)
    if recipe.model.quantize and base.is_quantized and expert_weights(base.skeleton):
        report(Notice("This checkpoint's experts stay in 16 bits. To quantize them, name the unquantized model."))
    if recipe.lora:
        check_adapter(recipe.lora, base, report)


def _read(recipe: Recipe, base: Base, history: History, report: Report) -> tuple[Corpus, UserCode]:
    code = UserCode.of(recipe, report, base.spec.media)
    if code.toolbox:
        Transcript(base.renderer).check(max(code.toolbox.offered.values(), key=len))
    corpus = load_corpus(recipe, base, report, code.toolbox, history)
    if code.rewards:
        _check_rewards(code, code.rewards, corpus)
        if corpus.train.original(0).get("tools") and not base.renderer.parse.call_syntax:
            report(Notice("ft cannot read this chat template's tool calls, so rewards get them only as text."))
    if corpus.template and not corpus.template.ends_turns and base.head.writes_text:
        cause = "neither the chat template nor the tokenizer has a token that ends an answer"
        raise UserError(
            "model.chat_template", cause, "set it to `chatml`, or name an `eos_token` in `model.special_tokens`"
        )
    return corpus, code


def _largest_tree(recipe: Recipe, schedule: Schedule) -> tuple[int, int]:
    """The tokens of a prefix that rows of the first steps share, and of the tree below it."""
    generations = settings.generations if (settings := generation_settings(recipe)) else 1
    first = islice(schedule.row_indices(), _STEPS_TO_FIND_TREES)
    steps = (make_step(schedule.rows, 0, indices.tolist()) for indices in first)
    return max(
        (prefixes.best_shared(step.groups, generations, sampled_tokens(recipe)) for step in steps), default=(0, 0)
    )


def _largest_step(recipe: Recipe, schedule: Schedule) -> int:
    """The tokens that the largest of the first steps computes. In a very large one, no shared prefix is looked for."""
    shares = recipe.engine.share_prefixes is not False
    largest = 0
    for indices in islice(schedule.row_indices(), _SAMPLED_STEPS):
        tokens = int(schedule.rows.tokens[indices].sum())
        if tokens <= _MOST_SAMPLED_TOKENS:
            tokens = _computed_tokens(recipe, schedule, indices, shares_prefixes=shares)
        elif settings := generation_settings(recipe):
            sampled = (sampled_tokens(recipe) + reply_room(recipe.grpo)[0]) * len(indices)
            tokens = settings.generations * (tokens + sampled)
        largest = max(largest, tokens)
    return largest


def _computed_tokens(recipe: Recipe, schedule: Schedule, indices: np.ndarray, *, shares_prefixes: bool) -> int:
    """The most that a step of these rows computes."""
    generations = settings.generations if (settings := generation_settings(recipe)) else 1
    examples = make_step(schedule.rows, 0, indices.tolist()).examples * (1 if shares_prefixes else generations)
    nodes = {node for branch in prefixes.branches([examples], shares_prefixes)[0] for node in branch}
    sampled = generations * (sampled_tokens(recipe) + reply_room(recipe.grpo)[0]) * len(indices)
    return sum(node.length for node in nodes) + sampled


def _check_rewards(code: UserCode, rewards: Rewards, corpus: Corpus) -> None:
    """Checks the rewards against the first row of each source."""
    environment = True if code.toolbox and code.toolbox.has_environments else None
    for rows in filter(None, (corpus.train, corpus.eval)):
        firsts = [(rows.where(index), rows.original(index)) for index in rows.starts[:-1]]
        rewards.check([Rollout.blank(where, row, environment) for where, row in firsts])
