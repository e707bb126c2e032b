"""Plays episodes with tools on the generation engine. While one's tool runs, the others go on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ft.engine.core.process_group import SINGLE_PROCESS, ProcessGroup
from ft.engine.data.formats import Chat
from ft.engine.data.functions import Tool
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.transcript import Transcript
from ft.engine.generation.requests import Engine, EngineFor, Handle, Request, Sampling
from ft.engine.methods.episodes.calls import Caller, Reply
from ft.engine.methods.episodes.episode import Episode, observed
from ft.engine.methods.episodes.toolbox import Session, Toolbox
from ft.errors import UserError
from ft.recipes.methods import Grpo

T = TypeVar("T")
_MARKUP_TOKENS = 256  # that a template may write around a turn's replies
_MALFORMED = Reply.error("unknown", "malformed", "This call cannot be read. Write it in the form that was described.")


@dataclass(frozen=True)
class Opening:
    """How an episode starts. `row` has its `prompt`, `columns` and `chat`; `key` and `index` key its random stream."""

    where: str
    row: Mapping[str, Any]
    key: tuple[int, ...]
    index: int = 0
    session: Session | None = None  # of a conversation that goes on


@dataclass
class _Game:
    episode: Episode
    tools: list[Tool]
    session: Session | None  # None in the processes that only follow
    limit: int  # on all its tokens
    handle: Handle
    malformed: int = 0


def reply_room(settings: Grpo) -> tuple[int, int]:
    """The tokens of replies that memory is planned for in an episode, and the most that it can have."""
    one = (settings.max_reply_tokens + _MARKUP_TOKENS) * settings.has_tools
    return one * (settings.max_turns > 1), one * (settings.max_turns - 1)


def _restore_lost_environments(games: Sequence[_Game]) -> None:
    for game in games:
        if game.episode.environment:
            game.episode.environment.restore_if_lost()


class Player:
    """`lockstep` has the processes that compute every row together. Only its first one runs the user's code."""

    def __init__(
        self,
        toolbox: Toolbox,
        transcript: Transcript,
        settings: Grpo,
        context: int,
        lockstep: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.toolbox, self.transcript, self.settings, self.context = toolbox, transcript, settings, context
        self.lockstep = lockstep
        self._caller = Caller(toolbox.pool, settings.tool_seconds)
        self.on_message: Callable[[Message], None] = lambda message: None

    def play(self, engine_for: EngineFor, openings: Sequence[Opening], sampling: Sampling) -> list[Episode]:
        """The environments of the episodes stay as they ended, until the next call."""
        games = self._games(openings, sampling)
        usual = max(len(each.episode.prompt) for each in games) + sampling.max_new_tokens + reply_room(self.settings)[0]
        longest = max(each.limit for each in games)
        engine = engine_for(len(games), min(usual, longest), longest)
        writing = {engine.submit(game.handle): number for number, game in enumerate(games)}
        calling: set[int] = set()
        try:
            while engine.is_busy or calling:
                ended = [writing.pop(each) for each in (engine.step() if engine.is_busy else ()) if each.is_finished]
                new = [number for number in sorted(ended) if self._end_turn(games[number], sampling)]
                calling.update(new)
                for number, replies in (
                    self._exchange(games, new, is_idle=not engine.is_busy).items() if calling else ()
                ):
                    calling.remove(number)
                    if self._go_on(games[number], replies, engine, sampling):
                        writing[games[number].handle] = number
        finally:
            self._caller.abandon_all()
        self._agreed(partial(_restore_lost_environments, games))
        return [game.episode for game in games]

    def _games(self, openings: Sequence[Opening], sampling: Sampling) -> list[_Game]:
        sessions: list[Session] = []

        def open_all() -> list[str]:
            if not any(each.session for each in openings):
                self.toolbox.close_all()
                self.toolbox.reserve([each.row for each in openings])
            sessions.extend(x.session or self.toolbox.open(x.where, x.row, (*x.key, x.index)) for x in openings)
            return ["" if each.session else own.observation for each, own in zip(openings, sessions, strict=True)]

        games, requests = [], dict[Any, Request]()
        for number, (opening, observation) in enumerate(zip(openings, self._agreed(open_all), strict=True)):
            tools, session = self.toolbox.schemas(opening.row["columns"]), sessions[number] if sessions else None
            if not (request := requests.get(same := (opening.key, observation))):
                request = requests[same] = Request(self._prompt(opening, observation, tools), 1, opening.key, 0, True)
            room = self.context - len(request.prompt)
            limit = len(request.prompt) + min(room, sampling.max_new_tokens + reply_room(self.settings)[1])
            handle = Handle(
                request, replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room)), opening.index
            )
            environment = session.environment if session else None
            episode = Episode(request.prompt, observation=observation, environment=environment)
            games.append(_Game(episode, tools, session, limit, handle))
        return games

    def _prompt(self, opening: Opening, observation: str, tools: list[Tool]) -> Any:
        messages = observed(opening.row["chat"], observation)
        try:
            prompt = self.transcript.renderer.prompt(Chat(messages, tools or None, len(messages)))
        except BadRow as problem:
            raise UserError(opening.where, problem.cause, problem.fix) from None
        if len(prompt) >= self.context:
            cause = f"with its observation the prompt has {len(prompt):,} tokens, and the context is {self.context:,}"
            raise UserError(opening.where, cause, "have the environment's `reset` return less")
        return prompt

    def _end_turn(self, game: _Game, sampling: Sampling) -> bool:
        """Reads the turn that has ended. Returns whether it has calls to answer."""
        episode, completion = game.episode, game.handle.completion
        episode.add_turn(completion, sampling.stop_tokens)
        response = self.transcript.renderer.parse(game.handle.request.prompt, completion.tokens, game.tools)
        game.malformed = response.malformed
        episode.messages.append(response.message)
        self.on_message(episode.messages[-1])
        if response.malformed or response.calls:
            has_tokens = len(episode.own.tokens) < sampling.max_new_tokens
            episode.is_cut |= not has_tokens or episode.counts["turns"] >= self.settings.max_turns
            return not episode.is_cut
        return False

    def _exchange(self, games: list[_Game], new: list[int], *, is_idle: bool) -> dict[int, list[Reply]]:
        def exchange() -> dict[int, list[Reply]]:
            if is_idle and not new and self.toolbox.patience.is_stopping():
                raise KeyboardInterrupt
            calls: Any = {x: (games[x].session, games[x].episode.messages[-1].get("tool_calls", [])) for x in new}
            return self._caller.exchange(calls, is_idle=is_idle)

        return self._agreed(exchange)

    def _go_on(self, game: _Game, replies: list[Reply], engine: Engine, sampling: Sampling) -> bool:
        """Extends the episode's row with the replies, cut to the room that it has. Returns whether they fit at all."""
        episode, replies = game.episode, replies + [_MALFORMED] * game.malformed
        episode.counts.update(["calls"] * len(replies) + [each.failure for each in replies if each.failure])
        left, room = (
            sampling.max_new_tokens - len(episode.own.tokens),
            game.limit - len(episode.prompt) - len(episode.tokens),
        )
        limit = self.settings.max_reply_tokens
        while True:
            messages, tokens = self._rendered(game, replies, limit)
            if len(tokens) + left <= room or not limit:
                break
            limit //= 2
        if len(tokens) >= room:
            episode.is_cut = True
            return False
        episode.counts["overlong"] += sum(
            len(x["content"]) != len(y.text) for x, y in zip(messages, replies, strict=True)
        )
        episode.add_replies(tokens, messages)
        for message in messages:
            self.on_message(message)
        game.handle = engine.extend(
            game.handle, tokens, replace(sampling, max_new_tokens=min(left, room - len(tokens)))
        )
        return True

    def _rendered(self, game: _Game, replies: list[Reply], limit: int) -> tuple[list[Message], list[int]]:
        texts = (self.transcript.cut(each.text, limit) for each in replies)
        messages = [{"role": "tool", "name": x.name, "content": text} for x, text in zip(replies, texts, strict=True)]
        try:
            return messages, self.transcript.replies(messages, game.tools, game.episode.tokens[-1])
        except BadRow as problem:  # such as several calls, where the template has room for one
            error = Reply.error("unknown", "malformed", f"The replies cannot be shown: {problem.cause}.")
            if replies == [error]:
                raise UserError("model.chat_template", problem.cause, problem.fix) from None
            replies[:] = [error]
            return self._rendered(game, replies, limit)

    def _agreed(self, work: Callable[[], T]) -> T:
        """What the first process in lockstep gets from `work`, or raises there, in all of them."""

        def attempt() -> tuple[Any, BaseException | None]:
            try:
                return work(), None
            except (UserError, KeyboardInterrupt) as error:
                return None, error

        result, error = self.lockstep.on_main(attempt)
        if error:
            raise error
        return result
