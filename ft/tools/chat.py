"""`ft chat`: a conversation with a run's tuned model or its base, framed as training framed it."""

import gc
import secrets
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.formats import Chat
from ft.engine.data.media import ATTACHMENTS, MARK, Attachment
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.engine.methods.episodes.play import Opening
from ft.engine.methods.episodes.toolbox import Session
from ft.engine.store.run import StoredRun
from ft.errors import UserError
from ft.tools.evaluate.shown import episode_turns
from ft.tools.generator import Generator, generating, plan_room
from ft.tools.stream import ResponseStream
from ft.tools.trained import Side, Trained

Show = Callable[[str], None]


class Conversation:
    def __init__(
        self,
        run: StoredRun,
        report: Report,
        system: str | None,
        max_new_tokens: int,
        temperature: float,
        *,
        media: tuple[str, ...] = (),
    ) -> None:
        self.run, self.report = run, report
        self.trained = Trained.open(run, report).with_media(media)
        self.max_new_tokens, self.temperature = max_new_tokens, temperature
        self.renderer = self.trained.renderer if system is None else self.trained.renderer.with_task(system=system)
        self.task = self.renderer.task
        self.turns: list[Message] = []
        self.side: Side = "tuned"
        self.was_cut_off = False
        self.toolbox = self.trained.new_toolbox()
        self.show_tool_use: Callable[[str, str], None] = lambda kind, text: None
        self._session: Session | None = None
        self._generator: Generator | None = None
        self._loaded = ExitStack()
        weakref.finalize(self, self._loaded.close)  # the collector would end its contexts in any order

    def switch(self, side: Side) -> Generator:
        """The conversation stays. One model is in memory at a time."""
        if side != self.side or not self._generator:
            if side == "base":
                _ = self.trained.untuned  # if that is refused, the loaded model stays
            self._generator = None
            self._loaded.close()
            gc.collect()
            model, self.side = self.trained.load(side), side
            self._loaded.enter_context(model.using(self.trained.fastest_route(model)))
            self._generator = self._loaded.enter_context(generating(model, plan_room(self.trained, lanes=1)))
        return self._generator

    def ask(self, text: str, show: Show, attachments: Sequence[Attachment] = ()) -> str:
        """Shows the answer piece by piece. Only a whole exchange joins the conversation."""
        generator = self.switch(self.side)
        if self.toolbox and not self.turns:
            self.toolbox.close_all()
            self._session = self.toolbox.open("the conversation", self._row([{"role": "user", "content": text}]))
            text += self._session.observation
        own = {ATTACHMENTS: list(attachments)} if attachments else {}
        turns = [*self.turns, {"role": "user", "content": MARK * len(attachments) + text, **own}]
        prompt, context = self._prompt(turns), generator.room.longest
        while len(prompt) + min(self.max_new_tokens, context // 4) > context and len(turns) > 1:
            turns = turns[next(at for at in range(1, len(turns)) if turns[at]["role"] == "user") :]
            prompt = self._prompt(turns)
        if len(prompt) >= context:
            cause = f"it has {len(prompt):,} tokens, and the model's context is {context:,}"
            raise UserError("the prompt", cause, "shorten it")
        if len(turns) <= len(self.turns):
            self.report(Notice("The conversation has outgrown the model's context, so its oldest turns are left out."))
        limit = min(self.max_new_tokens, context - len(prompt))
        sampling = Sampling(limit, frozenset(self.renderer.stop_tokens), self.temperature)
        try:
            answers = (self._play if self.toolbox else self._stream)(generator, turns, prompt, sampling, show)
        except BaseException:  # Ctrl-C may have come in the middle of a step
            self._generator = generator.renewed()
            raise
        if self.task.is_chat:
            self.turns = turns + answers
        return answers[-1]["content"]

    def _stream(
        self, generator: Generator, turns: list[Message], prompt: np.ndarray, sampling: Sampling, show: Show
    ) -> list[Message]:
        stream = ResponseStream(self.renderer, self.task.tools)
        shown = 0

        def show_more(handle: Handle) -> None:
            nonlocal shown
            stream.update(handle)
            if piece := stream.response.answer.strip()[shown:]:
                if not shown and stream.response.reasoning:
                    self.show_tool_use("reasoning", stream.response.reasoning)
                show(piece)
                shown += len(piece)

        handle = Handle(Request(prompt, 1, (secrets.randbits(63),), may_go_on=True), sampling)
        handle.on_token = show_more
        generator.engine.submit(handle)
        while generator.engine.is_busy:
            generator.engine.step()
        if not shown and stream.response.reasoning:
            self.show_tool_use("reasoning", stream.response.reasoning)
        self.was_cut_off = not stream.response.is_complete
        return [{"role": "assistant", "content": stream.response.answer.strip()}]

    def _play(
        self, generator: Generator, turns: list[Message], prompt: np.ndarray, sampling: Sampling, show: Show
    ) -> list[Message]:
        """Each turn is shown once it is whole, because until then it may yet turn out to be a call."""
        assert self.toolbox is not None
        player, held = self.trained.player(self.toolbox, generator.room.longest), list[Message]()

        def show_earlier(message: Message) -> None:
            held.append(message)
            if message["role"] == "tool" or "tool_calls" in message:
                for kind, text in episode_turns(held):
                    self.show_tool_use(kind, text)
                held.clear()

        player.on_message = show_earlier
        opening = Opening("the conversation", self._row(turns), (secrets.randbits(63),), session=self._session)
        (episode,) = generator.play(player, [opening], sampling)
        show(episode.answer.strip() if held else "")
        self.was_cut_off = episode.is_cut
        return episode.messages

    def _row(self, turns: list[Message]) -> dict[str, Any]:
        chat = self.renderer.framed(turns, tools=self.task.tools)
        assert isinstance(chat, Chat)
        return {"prompt": turns, "chat": chat.messages, "columns": self.task.reset_columns}

    def _prompt(self, turns: list[Message]) -> np.ndarray:
        try:
            return self.renderer.prompt(self.renderer.framed(turns, tools=self.task.tools))
        except BadRow as problem:
            raise UserError("the conversation", problem.cause, "leave that part out") from None
