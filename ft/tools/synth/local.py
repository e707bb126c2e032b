"""Writes the rows with a model on this machine, which is held to their schema."""

from collections.abc import Mapping
from functools import cached_property
from itertools import islice

from ft.engine.core.task import Spelling
from ft.engine.data.read.record import BadRow
from ft.engine.data.schema.constraint import Constraint
from ft.engine.device.memory import is_out_of_memory
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.errors import RunError, UserError
from ft.tools.generator import Generator, plan_room
from ft.tools.options import SynthOptions
from ft.tools.remote.client import seed_for
from ft.tools.runner import Runner
from ft.tools.synth.pairs import SCHEMA
from ft.tools.synth.writers import Receive

_PROMPT_TOKENS = 2048  # more than a passage and its earlier questions have in any script


class LocalWriter:
    def __init__(self, runner: Runner, options: SynthOptions) -> None:
        trained = runner.trained
        trained.require_text("`ft synth`")
        if not trained.template:
            raise UserError("--model", f"{trained.name} has no chat template", "name an instruction-tuned model")
        self._runner = runner
        self._options = options
        # Reasoning would take many times as long as the pair.
        arguments = trained.task.template_args | {"enable_thinking": False}
        asked = {"system": None, "is_chat": True, "template_args": arguments, "spelling": Spelling(reasons=False)}
        self._renderer = trained.renderer.with_task(**asked)
        self._room = plan_room(trained, min(plan_room(trained).longest, _PROMPT_TOKENS + options.max_new_tokens))
        self._constraint = Constraint.of_schema(self._renderer, SCHEMA)

    @cached_property
    def identity(self) -> object:
        return self._runner.trained.identity

    def write(self, prompts: Mapping[str, str], receive: Receive, *, is_resumed: bool) -> None:
        try:
            with self._runner.generator("tuned", self._room) as generator:
                self._write(generator, prompts, receive)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("The device ran out of memory. Free some, and try again.") from None

    def _write(self, generator: Generator, prompts: Mapping[str, str], receive: Receive) -> None:
        waiting = ((handle, key) for key, prompt in prompts.items() if (handle := self._handle(key, prompt)))
        running: dict[Handle, str] = {}
        while True:
            for handle, key in list(islice(waiting, 2 * self._room.lanes - len(running))):
                running[generator.engine.submit(handle)] = key
            if not running:
                return
            generator.engine.step()
            for handle in [each for each in running if each.is_finished]:
                response = self._renderer.parse(handle.request.prompt, handle.completion.tokens)
                receive(running.pop(handle), response.answer if response.is_complete else "")

    def _handle(self, key: str, prompt: str) -> Handle | None:
        """None if the model cannot take the prompt."""
        renderer = self._renderer
        try:
            tokens = renderer.prompt(renderer.framed(prompt))
        except BadRow:
            return None
        if (limit := min(self._options.max_new_tokens, self._room.longest - len(tokens))) < 1:
            return None
        stops = frozenset(renderer.stop_tokens)
        sampling = Sampling(limit, stops, self._options.temperature, constraint=self._constraint)
        return Handle(Request(tokens, 1, (seed_for(key),)), sampling)
