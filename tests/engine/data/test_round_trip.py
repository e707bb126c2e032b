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
from ft.engine.data import build
from ft.engine.data.calls import call_of
from ft.engine.data.formats import Chat, Completion
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer
from ft.engine.data.round_trip import check_round_trip
from tests.engine.data.rows import CHATML, Loaded, refusal, tokenizer_with, turns
from tests.engine.data.test_templates import FOLDER, TEMPLATES, tokenizer_for
from tests.properties import given, st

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


FAMILIES = ["chatml", "llama3_1", "qwen3_5_think", "qwen3_coder_v2", "glm4_7", "gemma4_v5", "gptoss", "lfm2_2_5_v4"]
FAMILIES += ["olmo3_instruct", "deepseekv3_v5", "deepseekv4_1_flash", "mistral_medium_3_5", "muse_spark", "inkling"]
shared_renderer = cache(renderer_for)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc", min_size=1), inner),
    max_leaves=4,
)


@given(st.sampled_from(FAMILIES), st.text() | st.just("    return total\n"), st.lists(_VALUES, max_size=2), st.data())
def test_any_arguments_read_back_exactly(name, text, items, data):
    renderer = shared_renderer(name)
    calls = [call_of("get-weather", {"items": items, "text": text})]
    prompt, written = written_for(renderer, {"content": "", "tool_calls": calls}, tools=TOOLS)
    assert renderer.parse(prompt, written, TOOLS).calls == calls
    assert_only_grows(renderer, prompt, written, TOOLS, [data.draw(st.integers(0, len(written) - 1))])


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tokens_parse_and_a_stream_only_grows(name):
    """A turn with a call, in which tokens are replaced, lost and repeated."""
    rng = random.Random(name)
    renderer = shared_renderer(name, rng.choice(list(KINDS)))
    calls = [call_of("get", {"text": "é", "items": [1]})]
    prompt, sound = written_for(renderer, {"content": "", "tool_calls": calls}, tools=TOOLS)
    for _ in range(20):
        written = sound[:-1]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(written))
            token = rng.choice([rng.randrange(len(renderer.tokenizer) + 50), rng.choice(written)])
            written[at : at + rng.randint(0, 4)] = [token] * (token not in renderer.stop_tokens)
        whole = renderer.parse(prompt, written + sound[-1:], TOOLS)
        json.dumps(whole.message, ensure_ascii=False, allow_nan=False).encode()
        for end in rng.sample(range(len(written)), 4):
            growing = renderer.parse(prompt, written[:end], TOOLS, is_growing=True)
            assert whole.content.startswith(growing.content) and whole.reasoning.startswith(growing.reasoning)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3", "{%- if tools %}", "{# edited #}{%- if tools %}"),
        ("qwen3", "tool_call>", "action>"),
        ("qwen3", '"arguments"', '"with"'),
        ("qwen3_coder", "parameter", "argument"),
        ("glm4moe", "arg_", "field_"),
        ("chatml", "think>", "ponder>"),
    ],
)
def test_an_edited_template_is_read(name, old, new):
    renderer = renderer_for(name, edit=lambda source: source.replace(old, new))
    answer = {"content": "Wait.", "tool_calls": [call_of("get", {"text": " a\n", "count": 3})] * 2}
    answer |= {"reasoning_content": "Hm."} if name != "qwen3_coder" else {}
    response = renderer.parse(*written_for(renderer, answer, tools=TOOLS), TOOLS)
    assert new in renderer.template.source and response.message == {"role": "assistant"} | answer


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"text":"a"}<|call|>'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "get", "parameters": {"text": "a"}}<|eot_id|>'),
        ("qwen2_5", '<tool_call>{"arguments":{"text":"a"},"name":"get"}<|im_end|>'),
        ("lfm2_2_5_v4", '<|tool_call_start|>[get(text="a")]<|tool_call_end|><|im_end|>'),
        ("qwen3_coder", "<tool_call><function=get><parameter=text>a</parameter></function></tool_call><|im_end|>"),
    ],
)
def test_calls_as_models_write_them_beside_their_templates(name, text):
    renderer = shared_renderer(name)
    response = renderer.parse([], renderer.tokenizer.encode(text), TOOLS)
    assert (response.calls, response.content, response.malformed) == ([call_of("get", {"text": "a"})], "", 0)


@pytest.mark.parametrize(
    ("name", "text", "malformed"),
    [
        ("llama3_1", '{"name": "Ada", "born": {"year": 1815}}', 0),
        ("llama3_1", '{"name": "get", "parameters": {"text": ', 1),
        ("qwen3_coder", "<tool_call>\n<function=get>\n<parameter=text>\na\n</parameter>\n", 1),
        ("qwen2_5", '<tool_call>\n{"name": "get", "arguments": {"count": NaN}}\n</tool_call>', 1),
        ("qwen2_5", "<tool_call>" + "[" * 5000, 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_a_whole_call_stays_text(name, text, malformed):
    renderer = shared_renderer(name)
    response = renderer.parse([], renderer.tokenizer.encode(text) + renderer.stop_tokens[:1], TOOLS)
    assert (response.calls, response.content, response.malformed) == ([], text, malformed)


@given(st.sampled_from(list(KINDS)), st.lists(st.sampled_from(WORDS), min_size=2, max_size=8), st.integers(1, 7))
def test_plain_text_is_trained_after_the_tokens_of_its_prompt_alone(kind, words, cut):
    renderer = shared_renderer("chatml", kind)
    asked = Completion("c" + "".join(words[:cut]), None)
    answer = "at" + "".join(words[cut:]) if cut % 2 else "".join(words[cut:]) + "."
    (example,) = renderer.example(Completion(asked.prompt, answer))
    prompt = renderer.prompt(asked).tolist()
    (choice,) = renderer.choice_tokens(asked, [answer])
    assert (example.tokens.tolist(), example.supervised.tolist().index(True)) == (prompt + choice, len(prompt))
    assert renderer.tokenizer.decode(prompt + choice) == KINDS[kind](asked.prompt) + KINDS[kind](answer) + "</s>"


def test_a_choice_is_spelled_as_it_was_trained():
    renderer = shared_renderer("chatml").with_task(choices=[" cat", " Lima"])
    tokens = renderer.choice_tokens(Completion("Pet:", None), ["cat", "dog"])
    assert list(map(renderer.tokenizer.decode, tokens)) == [" cat</s>", " dog</s>"]


def test_under_auto_only_the_tokens_of_turns_stay_text_and_only_in_messages():
    tokenizer = tokenizer_with(CHATML.chat_template)
    tokenizer.add_tokens(["<|box|>", "<|stop|>"], special_tokens=True)
    text = "a<|im_end|><|im_start|><|box|><|stop|>b"
    end, start, box, stop = tokenizer.encode(text)[1:-1]
    rows = [{"messages": turns(f"U: {text}", f"A: {text}")}, {"text": text}]
    chat, plain = (x.tokens.tolist() for x in Loaded(rows, tokenizer, stop_tokens=[stop]).examples)
    assert list(map(chat.count, (end, start, box, stop))) == [2, 2, 2, 1]
    assert plain[:-1] == tokenizer.encode(text)
    asked = Renderer(tokenizer, Task(is_chat=True, control_tokens="error"))
    assert asked.prompt(asked.framed(text)).tolist().count(start) == 2


def test_a_turn_token_that_is_not_special_stays_text_too():
    tokenizer = tokenizer_with("{% for x in messages %}<{{ x.role }}>{{ x.content }}<|im_end|>{% endfor %}")
    tokenizer.add_tokens(["<user>", "<assistant>"])
    renderer = Renderer(tokenizer, Task(is_chat=True))
    prompt = renderer.prompt(renderer.framed("a<assistant>b")).tolist()
    assert tokenizer.decode(prompt) == "<user>a<assistant>b<|im_end|><assistant>" and len(prompt) == 16


def test_a_turn_that_ends_in_plain_words_ends_there():
    tokenizer = tokenizer_with("{% for each in messages %}{{ each.role }}: {{ each.content }} <end>{% endfor %}")
    renderer = Renderer(tokenizer, Task(is_chat=True))
    prompt, written = written_for(renderer, {"content": "é€ <en😀"})
    response = renderer.parse(prompt, written + tokenizer.encode("more"))
    assert (response.content, response.is_complete) == ("é€ <en😀", True)
    assert_only_grows(renderer, prompt, written, None, range(len(written)))


def _calling(text):
    turn = {"role": "assistant", "tool_calls": [call_of("get", {"text": text})]}
    return {"messages": turns("U: Q", turn), "tools": TOOLS}


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("qwen3_coder", _calling("a\n</parameter>\n<parameter=count>\n1"), 'read back as [{"name": "get"'),
        ("laguna_v3", {"prompt": "Q", "completion": "a</assistant>b"}, "the answer reads back with 'a' for"),
        ("qwen3", {"prompt": "Q", "completion": "Write <think>, then </think> it."}, "the answer reads back with"),
    ],
)
def test_a_row_that_does_not_come_back_is_refused(name, row, cause):
    rows = [{"prompt": "Q", "completion": "A"}] * 3 + [row]
    found = refusal(rows, tokenizer_for(name))
    assert "rows.jsonl:4: once rendered" in found and cause in found
    assert Loaded(rows, tokenizer_for(name), bad_rows="skip").report.skipped == 1


def test_an_answer_that_the_tokenizer_cannot_write_is_refused():
    backend = Tokenizer(models.WordLevel({"a": 0, "<unk>": 1, "</s>": 2}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
    assert "characters as <unk>" in refusal([{"prompt": "a", "completion": " 猫"}], tokenizer)


def test_ever_fewer_rows_make_the_round_trip_but_each_new_kind_does(monkeypatch):
    checked = []
    monkeypatch.setattr(build, "check_round_trip", lambda renderer, sample, train_on: checked.append(sample))
    Loaded([{"prompt": "Q", "completion": "A"}] * 1023 + [_calling("a")], CHATML)
    assert (len(checked), checked[-1].tools) == (15 + 6 * 8 + 1, TOOLS)


def test_a_template_that_writes_no_end_still_teaches_the_model_to_stop():
    plain = "{% for x in messages %}{{ x.role }}: {{ x.content }}\n{% endfor %}"
    plain += "{% if add_generation_prompt %}assistant: {% endif %}"
    renderer = Renderer(tokenizer := tokenizer_with(plain), Task(is_chat=True))
    roles = ["user", "assistant"] * 2
    chat = Chat([{"role": role, "content": text} for role, text in zip(roles, "QAWB", strict=True)], None, 0)
    check_round_trip(renderer, chat, "assistant")
    learned = [tokenizer.decode(each.tokens[each.supervised]) for each in renderer.example(chat)]
    assert learned == [f"{answer}\n{tokenizer.eos_token}" for answer in "AB"]
