"""`ft chat`: a conversation with a model or its base, framed as training framed it."""

import json
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice
from ft.engine.data.cells import Cells
from ft.engine.data.columns import Column, Columns
from ft.engine.data.formats import Chat, without_marks
from ft.engine.data.media import ATTACHMENTS, MARK, Attachment, attachments_of
from ft.engine.data.messages import Message
from ft.engine.data.read.memory import as_in_a_file
from ft.engine.data.read.record import BadRow
from ft.engine.data.reading import Reading
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.engine.methods.episodes.play import Opening
from ft.engine.methods.episodes.toolbox import Session
from ft.errors import UserError, quoted
from ft.tools.constraints import constraint_for, schema_for
from ft.tools.evaluate.shown import episode_turns
from ft.tools.generator import Generator, plan_room
from ft.tools.options import AnswerOptions, Side
from ft.tools.runner import Runner
from ft.tools.stream import ResponseStream

Show = Callable[[str], None]


class Conversation:
    def __init__(self, runner: Runner, options: AnswerOptions) -> None:
        self.runner = runner
        self.options = options
        self.trained = trained = runner.trained
        trained.require_text("a chat")
        system = options.system
        self.renderer = trained.renderer if system is None else trained.renderer.with_task(system=system or None)
        self.task = self.renderer.task
        self._constraint = constraint_for(self.renderer, schema_for(trained, options))
        self.turns: list[Message] = []
        self.side = options.side
        self.was_cut_off = False
        self.toolbox = trained.new_toolbox()
        self.show_tool_use: Callable[[str, str], None] = lambda kind, text: None
        self._session: Session | None = None
        self._room = plan_room(trained, lanes=1)

    def switch(self, side: Side) -> None:
        """Loads that model. The conversation stays."""
        with self.runner.generator(side, self._room):
            self.side = side

    def ask(self, text: str, show: Show, attachments: Sequence[Attachment] = ()) -> str:
        """Shows the answer piece by piece. Only a whole exchange joins the conversation."""
        own = {ATTACHMENTS: list(attachments)} if attachments else {}
        return self.reply({"role": "user", "content": MARK * len(attachments) + text, **own}, show)

    def reply(self, message: Message, show: Show) -> str:
        if self.toolbox and not (self.turns and self._session):
            self.toolbox.close_all()
            self._session = self.toolbox.open("the conversation", self._row([message]))
            message = message | {"content": message["content"] + self._session.observation}
        turns = [*self.turns, message]
        prompt = self._prompt(turns)
        context = self._room.longest
        longest = context - min(self.options.max_new_tokens, context // 4)
        while len(prompt) > longest and (later := [at for at, x in enumerate(turns) if at and x["role"] == "user"]):
            turns = turns[later[0] :]
            prompt = self._prompt(turns)
        if len(prompt) >= context:
            cause = f"it has {len(prompt):,} tokens, and the model's context is {context:,}"
            raise UserError("the prompt", cause, "shorten it")
        if len(turns) <= len(self.turns):
            text = "The conversation has outgrown the model's context, so its oldest turns are left out."
            self.trained.report(Notice(text))
        limit = min(self.options.max_new_tokens, context - len(prompt))
        stops = frozenset(self.renderer.stop_tokens)
        sampling = Sampling(limit, stops, self.options.temperature, records_kept=False, constraint=self._constraint)
        with self.runner.generator(self.side, self._room) as generator:
            answers = (self._play if self.toolbox else self._stream)(generator, turns, prompt, sampling, show)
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


def answer_once(runner: Runner, prompt: Any, images: Sequence[Any], options: AnswerOptions) -> tuple[str, bool]:
    """The answer to a text or to a list of messages, and whether it was cut off."""
    if prompt is None and images:
        prompt = runner.trained.task.question or ""
    try:
        *earlier, last = _read_turns(prompt, images)
    except BadRow as problem:
        raise UserError("prompt", problem.cause, problem.fix.replace("the data file", "the working folder")) from None
    runner.take_media(tuple({each.kind for each in attachments_of([*earlier, last])}))
    conversation = Conversation(runner, options)
    conversation.turns = earlier
    return conversation.reply(last, lambda piece: None), conversation.was_cut_off


def _read_turns(prompt: Any, images: Sequence[Any]) -> list[Message]:
    """Reads them as a row with the columns `messages` and `images`."""
    if not isinstance(prompt, str | list | tuple):
        raise BadRow(f"{quoted(prompt)} is not valid here", "give a text, or a list of messages")
    if not (images or (prompt.strip() if isinstance(prompt, str) else prompt)):
        raise BadRow("it is empty", "give the text to answer")
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        fields = json.loads(json.dumps({"messages": given, "images": images}, default=as_in_a_file))
    except (TypeError, ValueError, OSError) as error:
        raise BadRow(str(error), "give text, and a picture as a path or a Pillow image") from None
    columns = Columns({role: Column(role, {role: role}) for role in fields}, ())
    cells = Cells(fields, columns, Reading(json_as_text=True, folder=Path.cwd()))
    turns = without_marks(cells.attached(cells.messages("messages")))
    if turns[-1]["role"] == "assistant":
        raise BadRow("its last message is the assistant's", "end it with the message to answer")
    return turns
