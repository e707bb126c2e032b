"""The one way between text and tokens: to training rows and prompts, and back from what a model wrote."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.core.task import Task
from ft.engine.data.cells import Turns
from ft.engine.data.control import ControlTokens
from ft.engine.data.dialects import ChatNormalizer
from ft.engine.data.encode import Encoder
from ft.engine.data.formats import Chat, Completion, Document, Sample, Segments, framed, without_marks
from ft.engine.data.functions import Tool
from ft.engine.data.media import TEXT_ONLY, Media, attachments_of
from ft.engine.data.media_text import spell_attachments
from ft.engine.data.messages import Message
from ft.engine.data.pieces import has_pieces, mark_pieces
from ft.engine.data.read.record import BadRow
from ft.engine.data.reading import Reading
from ft.engine.data.response import ResponseParser
from ft.engine.data.template import USE_CHATML, ChatTemplate
from ft.engine.data.turns import MarkedText, mark_turns, supervised_turns

LAST_TOKEN = "last_token"  # as `train_on`: a sample is one whole sequence, of which only the last token is marked
Question = Chat | Completion
_MOST_CONTEXTS = 1000


class Renderer:
    """Its methods raise `BadRow` for a sample that the template or the tokenizer cannot write."""

    def __init__(self, tokenizer: Any, task: Task, media: Media = TEXT_ONLY) -> None:
        self.tokenizer = tokenizer
        self.media = media
        has_template = bool(tokenizer.chat_template)
        self.template = ChatTemplate(tokenizer, task.template_args, task.stop_tokens) if has_template else None
        self._normalizer = ChatNormalizer(self.template) if self.template else None
        ends = [self.template.end_of_turn_id, self.template.end_of_call_id] if self.template else []
        stops = [*ends[: task.is_chat], *task.stop_tokens, tokenizer.eos_token_id, *ends]
        self.stop_tokens: list[int] = [token for token in dict.fromkeys(stops) if token is not None]
        self.task = replace(task, stop_tokens=self.stop_tokens)
        spelled_stops = [text for text, token in tokenizer.get_added_vocab().items() if token in stops]
        turn_tokens = self.template.turn_tokens if self.template else ()
        self.control = ControlTokens(tokenizer, task.control_tokens, turn_tokens, spelled_stops)
        self.encoder = Encoder(tokenizer, self.control, media)
        self._choices: dict[object, list[list[int]]] = {}

    def with_task(self, **changes: Any) -> "Renderer":
        return Renderer(self.tokenizer, replace(self.task, **changes), self.media)

    def framed(self, prompt: Turns, answer: Turns | None = None, tools: list[Tool] | None = None) -> Question:
        """A sample with the task's system prompt, as a chat or as plain text like the task's rows.

        For a task of plain text, one message is that text, and a system turn before it takes the task's place.
        """
        system = self.task.system
        roles = [] if isinstance(prompt, str) else [message["role"] for message in prompt]
        if not (self.task.is_chat or tools or attachments_of(prompt)) and roles in (["user"], ["system", "user"]):
            *opening, prompt = (message["content"] for message in prompt)  # type: ignore[index]
            system = opening[0] if opening else system
        return framed(prompt, answer, system, tools, is_chat=self.task.is_chat)

    def prompt(self, question: Question) -> np.ndarray:
        """The tokens that stand before an answer to it in training."""
        return self.example(question)[0].tokens

    def example(self, sample: Sample, train_on: str = "assistant") -> list[Example]:
        """The sequences that are trained."""
        return self.finished(sample, self.encoder.sequences(self.texts(sample, train_on)), train_on)

    @cached_property
    def parse(self) -> ResponseParser:
        """Called with a prompt's tokens and those that a model wrote, it gives their `Response`."""
        return ResponseParser(self._normalizer, self.encoder, self.stop_tokens)

    def answer_tokens(self, question: Question, answer: Message) -> list[int]:
        """All that the model is trained to write for this answer, through the token that it stops at."""
        if isinstance(question, Completion):
            sample: Sample = Completion(question.prompt, answer["content"])
        else:
            sample = Chat(without_marks([*question.messages, answer]), question.tools, len(question.messages))
        example = self.example(sample)[-1]
        tokens = example.tokens[example.supervised].tolist()
        has_end = tokens[-1] in self.stop_tokens or (isinstance(question, Chat) and self.parse.ends_in_text)
        return tokens if has_end else tokens + self.stop_tokens[:1]

    def choice_tokens(self, question: Question, choices: Sequence[str]) -> list[list[int]]:
        """`answer_tokens` for each choice. Questions that end alike get the same list."""
        if isinstance(question, Completion):
            question = Completion(question.prompt[max(0, len(question.prompt.rstrip()) - 1) :], None)
            context: object = question.prompt
        else:
            context = question.messages[-1]["role"], bool(question.tools)
        if (key := (context, *choices)) not in self._choices:
            if len(self._choices) > _MOST_CONTEXTS:
                self._choices.clear()
            answers = ({"role": "assistant", "content": each} for each in self._as_trained(choices))
            self._choices[key] = [self.answer_tokens(question, each) for each in answers]
        return self._choices[key]

    def normalised(self, text: str) -> str:
        """The text as the tokenizer gives it back, in the middle of a turn."""
        return self.parse.as_decoded(self.control.escaped_answer(f"a{text}a"))[1:-1]

    def in_dialect(self, chat: Chat, turns: Sequence[int] = ()) -> Chat:
        """The chat in the form that the template writes whole."""
        if self._normalizer is None:
            raise BadRow("the row is a chat, but the model has no chat template", USE_CHATML)
        return self._normalizer(chat, list(turns))

    def texts(self, sample: Sample, train_on: str, reading: Reading | None = None) -> list[MarkedText]:
        """The first half of `example`: what has to be tokenized. A row's `reading` gets the remarks."""
        match sample := self.control.escaped(sample, reading):
            case Chat():
                texts = self._chat(sample, train_on)
                is_whole = not texts[-1].spans
                texts = spell_attachments(texts, attachments_of(sample.messages), self.media)
                texts = [each for each in texts if each.spans or (is_whole and each is texts[-1])]
            case Completion(prompt, None):
                texts = [self._prompt_text(prompt)]
            case Completion(prompt, str(completion)):
                follows_prompt = train_on not in ("all", LAST_TOKEN)
                span = len(prompt) * follows_prompt, len(prompt) + len(completion)
                texts = [MarkedText(prompt + completion, [span], follows_prompts=follows_prompt)]
            case Document(text):
                texts = [MarkedText(text, [(0, len(text))])]
            case Segments(text, spans):
                texts = [MarkedText(text, spans)]
            case _:
                texts = []
        for each in texts:
            check_encodable(each.text)
        return texts

    def finished(self, sample: Sample, encoded: list[list[Example]], train_on: str) -> list[Example]:
        """The second half of `example`: a sample's sequences, from those of its `texts`."""
        if isinstance(sample, list):
            return sample
        examples = list(chain.from_iterable(encoded))
        if not isinstance(sample, Chat | Segments):
            is_prompt = isinstance(sample, Completion) and sample.completion is None
            examples = [self._with_special_tokens(examples[0], closed=not is_prompt)]
        for example in examples:
            if train_on == LAST_TOKEN:
                example.supervised[:] = np.arange(len(example)) == len(example) - 1
            example.supervised[:1] = False
        return examples

    def _chat(self, chat: Chat, train_on: str) -> list[MarkedText]:
        if chat.prompt_turns == len(chat.messages) or train_on == LAST_TOKEN or not self.template:
            spelled = self.in_dialect(chat)
            assert self.template is not None
            if chat.prompt_turns == len(chat.messages):
                return [self._prompt_text(self.template.prompt(spelled.messages, spelled.tools))]
            return [MarkedText(self.template.render(spelled.messages, spelled.tools), [])]
        template = self.template
        turns = supervised_turns(chat, train_on)
        everything = train_on == "all"
        if everything and any(turn.get("weight") == 0 or "learned" in turn for turn in chat.messages):
            chat = replace(chat, messages=[{"weight": 1} | turn for turn in chat.messages])
            everything = False
            turns = supervised_turns(replace(chat, prompt_turns=0), "all")

        def marked(chat: Chat) -> list[MarkedText]:
            return mark_turns(template, self.in_dialect(chat, turns), turns, everything=everything)

        return mark_pieces(chat, marked, "".join(template.closing).strip()) if has_pieces(chat) else marked(chat)

    def _prompt_text(self, text: str) -> MarkedText:
        return MarkedText(text[: self.encoder.prompt_end(text, len(text))], [])

    def _as_trained(self, choices: Sequence[str]) -> list[str]:
        """Each with the white space that it had in training, or that all the task's choices had before them."""
        own = {choice.strip(): choice for choice in self.task.choices}
        leads = {choice[: len(choice) - len(choice.lstrip())] for choice in self.task.choices}
        lead = leads.pop() if len(leads) == 1 else ""
        return [own.get(choice.strip(), lead + choice.removeprefix(lead)) for choice in choices]

    def _with_special_tokens(self, example: Example, *, closed: bool) -> Example:
        """Adds BOS if the tokenizer uses one, and EOS, unless the text has them already."""
        example = self.encoder.opened(example)
        eos = self.tokenizer.eos_token_id
        if closed and eos is None:
            raise BadRow("the tokenizer has no EOS token to end the text with", "use a model that has one")
        if not closed or example.tokens[-1:].tolist() == [eos]:
            return example
        return Example(np.append(example.tokens, np.int32(eos)), np.append(example.supervised, True))


def check_encodable(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        cause = f"the text holds half of a character (\\u{ord(text[error.start]):04x})"
        raise BadRow(cause, "it was probably cut in the middle of an emoji; fix or remove it") from None
