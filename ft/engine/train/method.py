"""Makes the recipe's method for a loaded model."""

from collections.abc import Callable
from typing import Any

from ft.engine.core.events import Report, Working
from ft.engine.core.plan import Plan
from ft.engine.data.schema.constraint import Constraint
from ft.engine.data.transcript import Transcript
from ft.engine.generation.requests import Sampling
from ft.engine.generation.vllm import VllmSampler
from ft.engine.methods.episodes.idle_prompts import IdlePrompts
from ft.engine.methods.episodes.play import Player, reply_room
from ft.engine.methods.method import Method, method_class
from ft.engine.model.model import Model
from ft.engine.model.reference_scores import ReferenceScores
from ft.engine.model.replay import ReplayedPass
from ft.engine.model.teacher import Teacher
from ft.engine.plan.frozen import Frozen
from ft.engine.plan.graphs import without_training_graphs
from ft.engine.plan.sampler import select_sampler
from ft.engine.train.job import Job
from ft.engine.train.load import own_device
from ft.errors import UserError
from ft.recipes.schema import generation_settings, method_of, needs_reference


def build_method(
    job: Job, model: Model, plan: Plan, save_sample: Callable[[dict], None], report: Report = lambda event: None
) -> tuple[Method, Plan]:
    """Returns the method, and the plan updated with what trying the graphs and the sampler showed."""
    recipe, sampler = job.recipe, None
    plan = _with_training_graphs(job, model, plan)
    if needs_reference(recipe):
        is_shared = job.common.keeps and not method_of(recipe).generates  # sampled rows never come again
        key = job.start_key, job.corpus.digest
        model.keep_reference(job.common.once("reference scores", key, ReferenceScores) if is_shared else None)
    if settings := generation_settings(recipe):
        schema = job.base.task.schema
        constraint = None if schema is None else Constraint.of_schema(job.base.renderer, schema)
        sampling = Sampling(
            settings.max_new_tokens, model.stop_tokens, settings.temperature, settings.top_p, constraint=constraint
        )
        prompt, (usual, most) = job.corpus.longest(), reply_room(recipe.grpo)
        longest = min(job.base.context, prompt + settings.max_new_tokens + usual + most)
        sampler, plan = select_sampler(model, plan, recipe, sampling, min(prompt + usual, longest), longest)
        if recipe.trl.use_vllm:
            sampler = VllmSampler(model, job.base.tokenizer, recipe, sampling)
    method = method_class(recipe.method)(model, recipe, job.base, job.code.rewards, sampler, save_sample)
    method.labels = job.labels
    if method.rewards:
        method.row_numbers = job.corpus.train.numbers.tolist()
    if recipe.grpo.skip_idle:
        method.idle_prompts = IdlePrompts()
    method.teacher = job.process_group.on_each(lambda: _load_others(job, model, report))
    if toolbox := job.code.toolbox:
        lockstep = model.parallelism.row_group
        method.player = Player(toolbox, Transcript(job.base.renderer), recipe.grpo, job.base.context, lockstep)
    return method, plan


def _load_others(job: Job, model: Model, report: Report) -> Teacher | None:
    """Loads the reward models where the rewards are called, and returns the teacher."""
    device, hardware, toolbox = own_device(job), job.planner.hardware, job.code.toolbox
    streams = bool(job.planner.streams_weights)

    def load(kind: str, role: str, frozen: Frozen, weights: Any = None) -> Model:
        def load_anew() -> Model:
            report(Working(f"Loading the {role} {frozen.name}"))
            return frozen.load(device, hardware, weights, streams=streams)

        return job.common.latest(kind, (frozen.base.spec.as_json(), weights is None, streams), load_anew)

    if job.process_group.is_main or (toolbox and toolbox.has_environments):
        for place, reward in enumerate(job.code.reward_models):
            reward.model = load(f"reward model {place}", "reward model", reward.frozen)
    if not job.teacher:
        return None
    settings = job.recipe.distill
    return Teacher(load("teacher", "teacher", job.teacher, model.base_copy), settings.beta, settings.temperature)


def _with_training_graphs(job: Job, model: Model, plan: Plan) -> Plan:
    if not plan.route.graphs:
        return plan
    if not (problem := ReplayedPass(model).start(job.planner.memory.estimate.pass_tokens(plan.route))):
        return plan
    if job.planner.graphs.is_required_for_training:
        raise UserError("engine.cuda_graphs", f"`true` cannot be used here: {problem}", "use `auto`")
    plan = without_training_graphs(plan, job.recipe.engine, problem)
    model.resize(plan.route)
    return plan
