"""`--against NAME --url URL`: a model behind OpenAI's API answers the same questions."""

from contextlib import suppress
from dataclasses import replace

from ft.engine.core.events import Counted, Notice
from ft.engine.data.functions import read_calls
from ft.engine.data.read.record import BadRow
from ft.engine.data.reading import Reading
from ft.engine.data.render import Renderer
from ft.engine.data.response import Response
from ft.engine.generation.endpoint import ChatReply, RequestFailed
from ft.errors import RunError, UserError
from ft.tools.evaluate.answers import Answer
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.evaluate.figures import Outcome
from ft.tools.evaluate.questions import Question
from ft.tools.remote.client import ChatRequest, RemoteModel, seed_for
from ft.tools.remote.forms import Form, OneOf, UnderSchema, Unusable, unfenced
from ft.tools.remote.messages import answer_in

_USUAL_NEW_TOKENS = 1024  # its tokenizer is not known, and it may reason first
_LABEL = -1  # in place of a sample's number
_Key = tuple[Question, int]


def remote_outcome(model: RemoteModel, evaluator: Evaluator) -> Outcome:
    """Rows whose request fails are taken out of the evaluator, so that they count for neither model."""
    if not evaluator.questions:
        raise UserError("--url", "these rows have no questions, and a remote model gives no loss", "remove it")
    if evaluator.code.toolbox:
        raise UserError("--url", "ft cannot play episodes with tools on a remote model", "compare with a local one")
    asking = _Asking(model, evaluator)
    asking.ask_freely()
    asking.ask_for_labels()
    if asking.failures:
        where, failure = next(iter(asking.failures.items()))
        evaluator.leave_out(asking.failures)
        if not evaluator.questions:
            raise RunError(f"{model.name} failed on every row ({failure}).")
        count = len(asking.failures)
        model.report(Notice(f"{count:,} rows are left out for both models, such as {where}: {failure}."))
    return evaluator.marked(asking.outcome())


class _Asking:
    def __init__(self, model: RemoteModel, evaluator: Evaluator) -> None:
        self._model = model
        self._evaluator = evaluator
        self._labels = OneOf(evaluator.labels) if evaluator.labels else None
        self._replies: dict[_Key, ChatReply] = {}
        self.failures: dict[str, RequestFailed] = {}  # by the row's place

    def ask_freely(self) -> None:
        decoding = self._evaluator.decoding
        schema = self._evaluator.schema
        form = UnderSchema(schema) if schema else Form()
        requests = {}
        for number, question in enumerate(self._evaluator.questions):
            for sample in range(decoding.samples):
                seed = {"seed": seed_for(decoding.seed, number, sample)} if decoding.temperature else {}
                requests[question, sample] = self._request(form, question, **seed, temperature=decoding.temperature)
        self._ask(requests)

    def ask_for_labels(self) -> None:
        """Only where its own greedy answer is not one already."""
        if labels := self._labels:
            left = [x for x in self._evaluator.questions if x.where not in self.failures and not self._own_label(x)]
            self._ask({(each, _LABEL): self._request(labels, each, temperature=0.0) for each in left})

    def outcome(self) -> Outcome:
        questions = self._evaluator.questions
        renderer = self._evaluator.trained.renderer
        samples = range(self._evaluator.decoding.samples)
        is_json = bool(self._evaluator.schema or renderer.task.schema)
        answers = [
            _answer(renderer, each, self._replies[each, sample], is_json=is_json)
            for each in questions
            for sample in samples
        ]
        return Outcome(None, answers, labels=[(self._label(each), None) for each in questions if self._labels])

    def _request(self, form: Form, question: Question, **parameters: float) -> ChatRequest:
        limit = self._evaluator.longest_answer or _USUAL_NEW_TOKENS
        return form.request(question.sample, **parameters, max_tokens=limit)

    def _ask(self, requests: dict[_Key, ChatRequest]) -> None:
        done = 0

        def receive(key: _Key, reply: ChatReply | RequestFailed) -> None:
            nonlocal done
            if isinstance(reply, RequestFailed):
                self.failures[key[0].where] = reply
            else:
                self._replies[key] = reply
            done += 1
            self._model.report(Counted(f"Asking {self._model.name}", done, len(requests)))

        self._model.ask_all(requests.items(), receive)

    def _own_label(self, question: Question) -> str | None:
        assert self._labels is not None
        reply = self._replies[question, 0]
        is_usable = reply.is_complete and not self._evaluator.decoding.temperature
        return self._labels.named_by(answer_in(reply)) if is_usable else None

    def _label(self, question: Question) -> str:
        """A model that names no label when it is given them all has that row wrong."""
        assert self._labels is not None
        with suppress(Unusable):
            return self._own_label(question) or self._labels.read(self._replies[question, _LABEL])["prediction"]
        return "(no label)"


def _answer(renderer: Renderer, question: Question, reply: ChatReply, *, is_json: bool) -> Answer:
    """Rewards take tokens, so the reply is written as our model would have written it."""
    text = unfenced(answer_in(reply)) if is_json else answer_in(reply)
    response = Response.of(text, is_complete=reply.is_complete)
    try:
        response = replace(response, calls=read_calls(reply.calls, Reading(json_as_text=True)))
    except BadRow:
        response = replace(response, malformed=len(reply.calls))
    if response.calls or response.content:
        with suppress(BadRow):
            tokens = renderer.answer_tokens(question.sample, response.message)
            tokens = tokens if reply.is_complete else tokens[:-1]
            if response.calls:
                response = renderer.parse(question.tokens, tokens, question.tools or [])
            return Answer(response, tokens)
    return Answer(response, renderer.stop_tokens[:1] * reply.is_complete)
