"""Under a constraint the engine writes what plain PyTorch writes under the same masks, token by token."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from ft.engine.core.task import Spelling, Task
from ft.engine.data.render import Renderer
from ft.engine.data.schema.constraint import Constraint
from ft.engine.generation.engine import CachedEngine, Room
from ft.engine.generation.generate import GenerateEngine
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.kernels.dispatch import pick
from ft.kernels.sample import sample
from ft.tools.tiny import tiny_tokenizer
from tests.engine.generation.test_engine import counting, finish
from tests.engine.generation.test_sampler import ROUTE, running
from tests.gpu.stand_in import any_card
from tests.support import TOKENIZER, needs_c, needs_triton_loops, plain_model

FIELDS = {"size": {"enum": ["small", "large", None]}, "née": {"type": "string", "maxLength": 2}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
RENDERER = Renderer(TOKENIZER, Task(is_chat=True))
STOPS = frozenset(RENDERER.stop_tokens)
CONSTRAINED = Sampling(60, STOPS, constraint=Constraint.of_schema(RENDERER, SCHEMA))
ROOM = Room(3, 300, 80)


def plain_log_probs(model, prompt, tokens, schema=SCHEMA):
    """Each token's log-probability among those that llguidance allows, with no code of ft's."""
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options["json_allow_general_unicode_escapes"] = True
    matcher = LLMatcher(from_tokenizer(TOKENIZER), LLMatcher.grammar_from_json_schema(schema, overrides=options))
    logits = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    allowed = []
    for token in tokens:
        allowed.append([bool(each) for each in matcher.compute_logit_bias()])
        matcher.consume_token(token)
    log_probs = logits.masked_fill(~torch.tensor(allowed), -torch.inf).log_softmax(dim=1)
    return log_probs[range(len(tokens)), tokens]


def rows():
    """Constrained and free, greedy and sampled, and one that is cut off among its forced tokens."""
    free = Sampling(9, STOPS)
    settings = [CONSTRAINED, free, replace(CONSTRAINED, temperature=0), replace(CONSTRAINED, max_new_tokens=5)]
    settings += [replace(CONSTRAINED, top_p=0.8), replace(free, temperature=0), CONSTRAINED]
    return [Handle(Request(np.arange(40, 43 + at, dtype=np.int32), 1, (at,)), x) for at, x in enumerate(settings)]


def completed(engine, handles):
    for handle in handles:
        engine.submit(handle)
        engine.step()
    finish(engine)
    return [handle.completion for handle in handles]


@pytest.mark.parametrize(("family", "looks_ahead"), [("gemma3", False), ("llama", True), ("qwen3_5", True)])
def test_constrained_and_free_rows_share_a_batch(tiny, family, looks_ahead):
    with running(tiny(family)) as model:
        engine = CachedEngine(model, ROOM, looks_ahead=looks_ahead)
        together = completed(engine, handles := rows())
        assert engine.cache.tree.make_room(ROOM.slots)
        alone = completed(GenerateEngine(model), rows())
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    assert TOKENIZER.decode(together[3].tokens) == '{"siz'
    plain = plain_model(tiny(family), "adapter")
    for handle in (handles[0], handles[2], handles[6]):
        own = handle.completion
        assert list(json.loads(TOKENIZER.decode(own.tokens[:-1]))) == ["size", "née"] and own.tokens[-1] in STOPS
        expected = plain_log_probs(plain, handle.request.prompt.tolist(), own.tokens)
        assert own.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_forced_tokens_enter_together_and_the_last_ones_never(tiny, family):
    schema = SCHEMA | {"properties": {"size": {"type": "boolean"}, "née": {"type": "boolean"}}}
    sampling = replace(CONSTRAINED, constraint=Constraint.of_schema(RENDERER, schema))
    with running(tiny(family)) as model:
        sizes = counting(model)
        (own,) = CachedEngine(model, ROOM).complete([Request(np.arange(5, dtype=np.int32), 1, (0,))], sampling)
    first = json.dumps(json.loads(TOKENIZER.decode(own.tokens[:-1]))["size"])
    assert sizes == [5, len('{"size": '), len(f'{first}, "née": '.encode())]


@needs_triton_loops
def test_on_a_card_graphs_and_the_triton_kernel_write_the_same(tiny):
    def two_rows(engine):
        return [each.tokens for each in completed(engine, rows()[1:3])]

    with running(tiny("qwen3")) as model:
        expected = two_rows(CachedEngine(model, ROOM))
    route = replace(ROUTE, kernels="triton", joined=True)
    with any_card(interpreted=["sample"]), running(tiny("qwen3"), route, "cuda") as model:
        engine = CachedEngine(model, ROOM)
        assert engine.capture() is None
        assert two_rows(engine) == expected


@needs_c
def test_the_c_kernel_draws_among_the_allowed_tokens_even_from_nan():
    torch.manual_seed(0)
    logits = torch.randn(4, 777)
    logits[3] = torch.nan
    is_allowed = np.random.default_rng(0).random((4, 800)) < [[0.5], [0.01], [1], [0.1]]
    allowed = torch.from_numpy(np.packbits(is_allowed, axis=1, bitorder="little"))
    settings = torch.tensor([[1, 0.3, 0.6], [0.5, 0, 0], [1, 0.9, 0.1], [0, 0, 0]])
    tokens = torch.zeros(4, dtype=torch.long)
    expected = sample(logits, settings, tokens.clone(), allowed)
    torch.testing.assert_close(pick(sample, "c")(logits, settings, tokens, allowed)[:3], expected[:3])
    assert is_allowed[range(4), tokens].all()


def accepts(renderer, text, schema=SCHEMA):
    """Whether a model may write this turn, in the tokens that training gives it."""
    tokenizer = renderer.tokenizer
    cursor = Constraint.of_schema(renderer, schema).start(renderer.prompt(renderer.framed("Which?")))
    for token in [*tokenizer.encode(text), renderer.stop_tokens[0]]:
        if not np.unpackbits(cursor.allowed(), count=len(tokenizer), bitorder="little")[token]:
            return False
        cursor.advance(token)
    return True


ANSWER = '{"size": null, "née": "é"}'
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think>\n"
    "{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_the_constraint_begins_after_the_reasoning(opening, has_tokens):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"] * has_tokens)
    tokenizer.chat_template = _TURNS.replace("OPENING", opening)
    renderer = Renderer(tokenizer, Task(is_chat=True))
    thought = '<think>\nNot {"size": 1}, as 1 < 2.\n</think>\n\n'.removeprefix(opening)
    assert accepts(renderer, thought + ANSWER)
    assert not accepts(renderer, thought + "It is " + ANSWER)
    assert not accepts(renderer, thought.partition("</")[0])
    taught_none = renderer.with_task(spelling=Spelling(reasons=False))
    assert accepts(taught_none, "<think>\n\n</think>\n\n".removeprefix(opening) + ANSWER)
    assert not accepts(taught_none, thought + ANSWER)
    assert not accepts(RENDERER, "<think>\n\n</think>\n\n" + ANSWER)
