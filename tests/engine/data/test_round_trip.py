"""What is trained follows the prompt that is asked, and parses back as the row's answer, whole and streamed."""

import json
import random
import re
from functools import cache, partial
from unicodedata import normalize

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ft.engine.core.task import Task
from ft.engine.data.calls import call_of
from ft.engine.data.formats import Chat
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer
from ft.engine.data.round_trip import check_round_trip
from tests.engine.data.rows import CHATML, turns
from tests.engine.data.test_templates import FOLDER, TEMPLATES

# Kinds of tokenizer, and what each does to text.
KINDS = {"bytes": str, "sentencepiece": lambda text: text.replace("▁", " "), "normalising": partial(normalize, "NFKC")}
WORDS = ["a", "cat", "Lima", "12", "null", "e\u0301", "\ufb01", "\uff21", "東京", "বাংলা", "עברית", "😀", "  ", "\n\n"]
WORDS += list(".:\"'\\{}<>é \n\t")
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "table": "object", "none": "null"}
PARAMETERS = {"type": "object", "properties": {x: {"type": kind, "description": "Any."} for x, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any.", "parameters": PARAMETERS}}
    for name in ("get-weather", "get")
]


@cache
def _backend(kind):
    corpus = ["a cat in Lima.\n\nThe cat: a cat\n\n\n    return a  cat", "user assistant system\n\n"] * 5
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=50, show_progress=False))
        model = json.loads(backend.to_str())["model"]
        vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
        backend.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        return backend.to_str()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if kind == "normalising":
        backend.normalizer = normalizers.NFKC()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    return backend.to_str()


def renderer_for(name, kind="bytes", edit=lambda source: source, **task):
    """The template's markup is made of tokens, as in its own tokenizer."""
    source = edit(CHATML.chat_template if name == "chatml" else (FOLDER / f"{name}.jinja").read_text())
    backend = Tokenizer.from_str(_backend(kind))
    special = set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\|\"\|>", source))
    backend.add_special_tokens(["<s>", "</s>", *sorted(special)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = source
    stops = [backend.token_to_id(x) for x in ("<|user|>", "<|observation|>") if name.startswith("glm")]
    return Renderer(tokenizer, Task(is_chat=True, stop_tokens=stops, **task))


def written_for(renderer, answer, question="Where?", tools=None):
    """The prompt's tokens, and the supervised ones, which must follow them."""
    asked = renderer.framed(question, tools=tools)
    prompt = renderer.prompt(asked).tolist()
    (example,) = renderer.example(Chat([*asked.messages, {"role": "assistant"} | answer], tools, 1))
    written = example.tokens[example.supervised].tolist()
    assert example.tokens[: len(prompt) + len(written)].tolist() == prompt + written
    return prompt, written


def assert_only_grows(renderer, prompt, written, tools, ends):
    """Each cut gives the beginning of the whole, streamed or cut off, and never a call."""
    whole = renderer.parse(prompt, written, tools)
    for end in ends:
        growing = renderer.parse(prompt, written[:end], tools, is_growing=True)
        cut = renderer.parse(prompt, written[:end], tools)
        assert (cut.is_complete, cut.calls, growing.calls) == (False, [], [])
        for name in ("text", "answer", "content", "reasoning"):
            assert getattr(cut, name).startswith(getattr(growing, name)), (name, end)
            assert getattr(whole, name).startswith(getattr(growing, name)), (name, end)
        assert whole.content.startswith(cut.content.rstrip("\ufffd").rstrip()), end


def some_text(rng, more=()):
    return "".join(rng.choices([*WORDS, *more], k=rng.randint(0, 5)))


@pytest.mark.parametrize("name", ["chatml", *TEMPLATES])
def test_every_template_gives_back_content_reasoning_and_calls(name):
    rng = random.Random(name)
    # A variant for training differs from its template only in the marks of what is generated.
    for kind in rng.sample(list(KINDS), 1 if name.endswith("_training") else 3):
        renderer = renderer_for(name, kind)
        forged = sorted(renderer.template.turn_tokens)
        content = f"x{some_text(rng, forged)}y"
        arguments = {"text": some_text(rng, forged), "count": 7, "flag": False, "none": None}
        arguments |= {"items": [1.5, some_text(rng)], "table": {"k": [{"j": None}]}}
        calls = [
            call_of("get-weather", dict(rng.sample(sorted(arguments.items()), rng.randint(1, 6)))),
            call_of("get", {}),
        ]
        answers = [{"content": content}, {"content": content, "reasoning_content": f"r{some_text(rng, forged)}s"}]
        answers += [{"content": "", "tool_calls": calls[:1]}, {"content": "", "tool_calls": rng.sample(calls, 2)}]
        for answer in answers:
            tools = TOOLS if "tool_calls" in answer else None
            try:
                prompt, written = written_for(renderer, answer, some_text(rng, forged) + "?", tools)
            except BadRow as problem:
                assert answer is not answers[0] and ("chatml" in problem.fix or "enable_thinking" in problem.fix)
                assert (
                    answer is not answers[2]
                    or not re.search("tool_calls|<.tool.>", renderer.template.source)
                    or name == "mistral_v2"
                )
                continue
            response = renderer.parse(prompt, written, tools)
            expected = normalised({"role": "assistant"} | answer, KINDS[kind])
            assert (response.message, response.is_complete) == (expected, True), (kind, response.text)
            assert_only_grows(renderer, prompt, written, tools, rng.sample(range(len(written)), 3))
            check_round_trip(
                renderer, Chat([*turns("U: Where?"), {"role": "assistant"} | answer], tools, 1), "assistant"
            )


def normalised(value, normalise):
    if isinstance(value, dict):
        return {key: normalised(entry, normalise) for key, entry in value.items()}
    if isinstance(value, list):
        return [normalised(entry, normalise) for entry in value]
    return normalise(value) if isinstance(value, str) else value
