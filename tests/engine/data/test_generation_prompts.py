"""Each turn is trained after the very prompt that the model gets when it is to write that turn."""

import re

import pytest

from ft.engine.core.task import Task
from ft.engine.data.render import Renderer
from tests.engine.data.rows import Loaded, refusal, turns
from tests.engine.data.test_templates import CASES, TOOLS, tokenizer_for

_QUESTION, _CALL, _REPLY, _ANSWER = CASES["tools"]["messages"]
_THINKING = {"enable_thinking": True, "thinking": True}


def thinking(message, thought):
    return message | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)


def prompts_and_answers(loaded):
    pairs = []
    for text in loaded.texts:
        pairs += [(re.sub("[«»]", "", text[: x.start()]), x[1]) for x in re.finditer("«(.*?)»", text, re.DOTALL)]
    return sorted(pairs, key=lambda pair: len(re.findall(r"Answer\d", pair[0])))


def assert_follows_prompts(name, messages, tools, arguments):
    tokenizer = tokenizer_for(name)
    loaded = Loaded([{"messages": messages, "tools": tools}], tokenizer, template_args=arguments)
    own = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, (context, answer) in zip(own, prompts_and_answers(loaded), strict=True):
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": True, **arguments}
        assert context == tokenizer.apply_chat_template(messages[:at], **options)
        assert re.findall(r"Thought\d|Answer\d|User\w+|\w+Text", answer) == sorted(
            set(re.findall(r"Thought\d|Answer\d", str(messages[at]))), reverse=True
        )
    return loaded


@pytest.mark.parametrize("last_thinks", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "gptoss",
        "qwen3_5_think",
        "qwen3_5_nothink",
        "gemma4_v5",
        "gemma4_v10",
        "glm4moe",
        "glm4_7",
        "deepseekv4_1_flash",
        "nemotron_3_nano",
        "mistral_medium_3_5",
        "lfm2_2_5_v4",
    ],
)
def test_reasoning_and_a_call_then_a_reply_and_an_answer(name, last_thinks):
    messages = [
        _QUESTION,
        thinking(_CALL, "Thought0"),
        _REPLY,
        thinking(_ANSWER, "Thought1") if last_thinks else _ANSWER,
    ]
    assert_follows_prompts(name, [*messages, *turns("U: UserAgain", "A: Answer2")], TOOLS, _THINKING)


def test_gpt_oss_writes_the_answers_channel_after_its_own_reasoning():
    messages = [_QUESTION, thinking(_CALL, "Thought0"), _REPLY, _ANSWER]
    loaded = assert_follows_prompts("gptoss", messages, TOOLS, {})
    (text,) = loaded.texts
    assert text.endswith("<|start|>assistant«<|channel|>final<|message|>Answer1<|return|>»")
    assert "in 1 of 1 rows" in loaded.notes


@pytest.mark.parametrize(
    ("name", "arguments", "ending"),
    [
        ("gemma4_v10", {}, "model\n<|channel>thought\n<channel|>«Answer3<turn|>»\n"),
        ("nemotron_3_nano", {}, "<think>\n«\n</think>\nAnswer3<|im_end|>»\n"),
        ("nemotron_3_nano", {"enable_thinking": False}, "<think></think>«Answer3<|im_end|>»\n"),
        ("deepseek_r1_distill", {}, "<think>\n«\n</think>\n\nAnswer3<\uff5cend▁of▁sentence\uff5c>»"),
        ("olmo3_think", {}, "<think>«\n</think>\n\nAnswer3</s>»"),
        ("glm4_7", {}, "<think>«</think>Answer3<|user|>»"),
        ("deepseekv3_v6", _THINKING, "<think>«</think>Answer3<\uff5cend▁of▁sentence\uff5c>»"),
    ],
)
def test_answers_without_reasoning_under_a_prompt_that_has_a_thought(name, arguments, ending):
    row = CASES["several turns"]
    assert assert_follows_prompts(name, row["messages"], None, arguments).texts[-1].endswith(ending)
    texts = Loaded([row], tokenizer_for(name), template_args=arguments, train_on="all").texts
    learned = "".join(span for text in texts for span in re.findall("«(.*?)»", text, re.DOTALL))
    assert sorted(re.findall(r"Answer\d", learned)) == ["Answer1", "Answer2", "Answer3"]


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4_v10"])
def test_reasoning_that_the_prompt_rules_out_is_refused_with_the_fix(name):
    rows = [{"messages": [_QUESTION, answer]} for answer in (_ANSWER, thinking(_ANSWER, "Thought1"))]
    found = refusal(rows, tokenizer_for(name), bad_rows="skip")
    assert re.search(r"jsonl:2.*thinking off.*enable_thinking: true.*1 of 2 rows", found, re.DOTALL)
    assert "Thought1" in Loaded(rows, tokenizer_for(name), template_args={"enable_thinking": True}).texts[1]


@pytest.mark.parametrize(("name", "opener"), [("glm4moe", "<|user|>"), ("glm4_7", "<|user|>"), ("glm5_3", "<|user|>")])
def test_the_next_turns_opener_is_supervised_and_is_a_stop_token(name, opener):
    tokenizer = tokenizer_for(name)
    stops = tokenizer.convert_tokens_to_ids([opener, "<|observation|>"])
    renderer = Renderer(tokenizer, Task(is_chat=True))
    assert renderer.stop_tokens == [stops[0], tokenizer.eos_token_id, stops[1]]
    loaded = Loaded([CASES["tools"], CASES["several turns"]], tokenizer)
    ends = [answer[answer.rindex("<") :] for _, answer in prompts_and_answers(loaded)]
    assert sorted(ends) == ["<|observation|>", *[opener] * 4]


def test_the_digest_of_the_tokens_follows_the_masks_but_not_the_date():
    def digest(name="qwen2_5", **data):
        return Loaded([CASES["several turns"]], tokenizer_for(name), **data).corpus.token_digest

    assert digest() == digest(max_length=9999) != digest(train_on="last_turn")
    assert digest("gptoss") is None
