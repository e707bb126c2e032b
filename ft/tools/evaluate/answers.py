"""Answers to the questions, through the engine."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ft.engine.data.messages import Message
from ft.engine.data.response import Response
from ft.engine.data.schema.constraint import Constraint
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.tools.evaluate.questions import Question
from ft.tools.generator import Generator
from ft.tools.trained import Trained

_SHORTEST_LIMIT = 32


@dataclass(frozen=True)
class Answer:
    response: Response
    tokens: list[int]
    messages: list[Message] = field(default_factory=list)  # of an episode with tools
    marks: dict[str, float] = field(default_factory=dict)  # that could only be given while it was played


@dataclass(frozen=True)
class Decoding:
    """How many answers each question gets, and how they are drawn. A temperature of 0 is greedy."""

    samples: int = 1
    temperature: float = 0.0
    seed: int = 0


def answer_all(
    trained: Trained,
    generator: Generator,
    questions: Mapping[int, Question],
    limits: dict[bytes, int],
    decoding: Decoding,
    count: Callable[[int], None],
    constraint: Constraint | None = None,
) -> list[Answer]:
    """Each question's answers in turn. Its number keys their random streams, and `count` is told how many are done.

    A prompt that appears twice is answered once. They are sorted, so neighbours share what they begin with.
    """
    engine = generator.engine
    stops = frozenset(trained.renderer.stop_tokens)
    handles = {}
    for key, number in sorted({each.tokens.tobytes(): number for number, each in questions.items()}.items()):
        request = Request(questions[number].tokens, decoding.samples, (decoding.seed, number))
        sampling = Sampling(limits[key], stops, decoding.temperature, records_kept=False, constraint=constraint)
        handles[key] = [engine.submit(Handle(request, sampling, index)) for index in range(decoding.samples)]
    done = 0
    while engine.is_busy:
        done += sum(handle.is_finished for handle in engine.step())
        count(done // decoding.samples)
    return [
        read_answer(trained, x, each.completion.tokens)
        for x in questions.values()
        for each in handles[x.tokens.tobytes()]
    ]


def read_answer(trained: Trained, question: Question, tokens: list[int]) -> Answer:
    has_calls = question.expected and question.expected.calls
    return Answer(
        trained.renderer.parse(question.tokens, tokens, question.tools or ([] if has_calls else None)), tokens
    )


def answer_limits(trained: Trained, questions: list[Question], asked: int | None) -> dict[bytes, int]:
    """An answer far longer than the expected one cannot match it, and a base model often would go on and on."""
    base = trained.base
    limits: dict[bytes, int] = defaultdict(lambda: 1)
    for question in questions:
        limit = asked
        if not limit:
            text = question.expected.text if question.expected else ""
            expected = len(base.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
            limit = max(_SHORTEST_LIMIT, 1 << (expected * 5 // 4 + 8).bit_length())
        prompt = question.tokens.tobytes()
        limits[prompt] = max(limits[prompt], min(limit, base.context - len(question.tokens)))
    return limits
