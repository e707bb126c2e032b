"""Formats, forced calls, `echo` and `/v1/responses`. The models are random, so only a grammar makes them right."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel

from ft.engine.generation.engine import CachedEngine
from ft.tools.serve import grammars
from tests.servers import real_template, save_long_model, serving
from tests.shipping import asking, load_plainly
from tests.support import TOKENIZER

WITH_ARGUMENTS = "{{ mood }}{{ reasoning_effort }}" + TOKENIZER.chat_template


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    is_fed: bool


class Walk(BaseModel):
    where: Literal["park", "street"]


TOOLS = [openai.pydantic_function_tool(each) for each in (Pet, Walk)]


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    templates = {"plain": WITH_ARGUMENTS} | {name: real_template(name) for name in ("qwen3", "qwen3_5_think")}
    others = {name: save_long_model(folder / name, template) for name, template in templates.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FT_CACHE_DIR", str(folder / ".cache"))
        with serving({"qwen2_5": long_model, **others}) as running:
            yield running


def chat(server, model="qwen2_5", **options):
    return server.client.chat.completions.create(
        model=model, messages=asking("Go", None), **{"seed": 0, "max_tokens": 120} | options
    )


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def test_parse_gives_the_class_whole_and_streamed(server):
    request = {"model": "qwen2_5", "messages": asking("Go"), "response_format": Pet, "seed": 1, "stop": '"'}
    choices = server.client.chat.completions.parse(**request, n=4, prompt_cache_key="a", service_tier="auto").choices
    assert all(isinstance(each.message.parsed, Pet) for each in choices)
    with server.client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed
    (cut,) = chat(server, response_format={"type": "json_object"}, max_tokens=1).choices
    assert (cut.message.content, cut.finish_reason) == ("{", "length")


@pytest.mark.parametrize("model", ["qwen2_5", "plain", "qwen3", "qwen3_5_think"])
def test_a_call_is_forced_under_any_template(server, model):
    options = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    for choice in chat(server, model, tool_choice="required", n=3, **options).choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        {"Pet": Pet, "Walk": Walk}[call.function.name].model_validate_json(call.function.arguments)
    named = {"type": "function", "function": {"name": "Walk"}}
    deltas = [each.choices[0].delta for each in chat(server, model, tool_choice=named, stream=True, **options)]
    assert not any(each.content for each in deltas)
    Walk.model_validate_json(deltas[-1].tool_calls[0].function.arguments)


@pytest.mark.parametrize("model", ["qwen2_5", "plain"])
def test_with_tools_and_a_format_an_answer_is_a_call_or_of_the_format(server, model):
    options = {"tools": TOOLS[1:], "response_format": as_format({"const": [1]}), "n": 16, "temperature": 2}
    messages = [each.message for each in chat(server, model, **options).choices]
    assert {
        each.tool_calls[0].function.name if each.tool_calls else "".join(each.content.split()) for each in messages
    } == {"Walk", "[1]"}


def test_a_request_sets_the_templates_arguments_for_itself(server):
    def prompt_tokens(**options):
        return chat(server, "plain", max_tokens=1, **options).usage.prompt_tokens

    own = prompt_tokens(extra_body={"chat_template_kwargs": {"mood": "calm", "other": 1}}, reasoning_effort="low")
    assert own - prompt_tokens() == len("calmlow")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"response_format": as_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": as_format({"$ref": "other.json"})}, "fetches nothing"),
        ({"response_format": as_format({"enum": list(range(50_000))})}, "too large"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "Run"}}}, "not among"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "cannot set"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(server, **options)


def test_others_are_answered_while_a_schema_is_compiled(server, monkeypatch):
    compiled = grammars._compiled
    has_begun = threading.Event()
    may_end = threading.Event()

    def slowly(renderer, wanted, **options):
        if "slow" in wanted:
            has_begun.set()
            may_end.wait(30)
        return compiled(renderer, wanted, **options)

    monkeypatch.setattr(grammars, "_compiled", slowly)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(chat, server, response_format=as_format({"const": "slow"}))
        has_begun.wait(30)
        assert chat(server, response_format=as_format({"const": 7})).choices[0].message.content == "7"
        assert not slow.done()
        may_end.set()
        assert slow.result().choices[0].message.content == '"slow"'


def test_echo_gives_the_prompt_with_its_log_probabilities(server, long_model):
    request = {"model": "qwen2_5", "prompt": ["abc", "de"], "temperature": 0, "logprobs": 1}
    alone = server.client.completions.create(**request, max_tokens=2).choices[0]
    first, second = server.client.completions.create(**request, max_tokens=2, echo=True).choices
    assert first.text == "abc" + alone.text and second.text.startswith("de")
    ids = torch.tensor(TOKENIZER.encode("abc"))
    expected = load_plainly(long_model)(ids[None]).logits[0, :-1].log_softmax(-1)
    own = first.logprobs
    assert (own.tokens[:3], own.token_logprobs[0], own.text_offset[:4]) == (list("abc"), None, [0, 1, 2, 3])
    assert own.token_logprobs[1:] == pytest.approx(
        expected[[0, 1], ids[1:]].tolist() + alone.logprobs.token_logprobs, abs=1e-4
    )
    assert [max(each.values()) for each in own.top_logprobs[1:3]] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    scored = server.client.completions.create(**request, max_tokens=0, echo=True).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == ("abc", own.token_logprobs[:3])


def test_responses_answer_as_a_chat_does(server):
    request = {"model": "qwen2_5", "input": "Go", "instructions": "Sort it.", "temperature": 0, "max_output_tokens": 6}
    raw = server.client.responses.with_raw_response.create(**request, store=True)
    response = openai.types.responses.Response.model_validate(json.loads(raw.text))
    same = server.client.chat.completions.create(model="qwen2_5", messages=asking("Go"), temperature=0, max_tokens=6)
    assert (response.output_text, response.status) == (same.choices[0].message.content, "incomplete")
    assert response.usage.total_tokens == same.usage.total_tokens
    with server.client.responses.stream(model="qwen2_5", input="Go", text_format=Pet) as stream:
        text = "".join(each.delta for each in stream if each.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == Pet.model_validate_json(text)
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        server.client.responses.create(model="qwen2_5", input="Go", previous_response_id="resp_1")


def test_reasoning_and_calls_are_items_that_can_be_sent_back(server, monkeypatch):
    prompts = []

    def scripted(engine, handle):
        prompts.append(TOKENIZER.decode(handle.request.prompt))
        call = json.dumps({"name": "Walk", "arguments": {"where": "park"}})
        text = f"<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{call}\n</tool_call>"
        for token in TOKENIZER.encode(text + "<|im_end|>"):
            handle.completion.tokens.append(token)
            handle.on_token(handle)

    monkeypatch.setattr(CachedEngine, "submit", scripted)
    request = {"model": "qwen3", "tools": [{"type": "function", **TOOLS[1]["function"]}]}
    events = list(server.client.responses.create(**request, input="Go", stream=True))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [each.item for each in events if each.type == "response.output_item.done"] == output
    thought, message, call = output
    assert (thought.content[0].text, message.content[0].text, call.arguments) == ("Hm.", "Wait.", '{"where": "park"}')
    reply = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    server.client.responses.create(**request, input=[*asking("Go", None), *output, reply])
    assert prompts[1].startswith(prompts[0] + "<think>\nHm.\n</think>\n\nWait.\n<tool_call>") and "Sunny" in prompts[1]
