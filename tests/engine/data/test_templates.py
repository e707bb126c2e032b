"""Tokens and masks are right for any chat template, and for any way that a tokenizer splits text."""

import re
from pathlib import Path

import numpy as np
import pytest
import trl
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ft import UserError
from ft.engine.data import encode
from ft.engine.data.turns import MarkedText
from tests.engine.data.rows import Loaded, chatml, refusal, tokenizer_with, turns
from tests.properties import given, st
from tests.support import TOKENIZER

FOLDER = Path(trl.__file__).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "ToolText", "parameters": _PARAMETERS}}]
_CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Answer0"}}}
_REPLY = {"role": "tool", "content": "ReplyText", "name": "forecast", "tool_call_id": "abc123xyz"}
CASES = {
    "one turn": {"messages": turns("U: UserText", "A: Answer1")},
    "several turns": {
        "messages": turns("U: UserText", "A: Answer1", "U: UserAgain", "A: Answer2", "U: UserLast", "A: Answer3")
    },
    "system prompt": {"messages": turns("S: SystemText", "U: UserText", "A: Answer1")},
    "tools": {
        "messages": turns(
            "U: UserText", {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _REPLY, "A: Answer1"
        ),
        "tools": TOOLS,
    },
}


def tokenizer_for(name):
    """Byte-level, with the template's markup as special tokens, as its own tokenizer would have them."""
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tokenizer_with(source)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_\w+>|<\w+\|>", source))), special_tokens=True
    )
    return tokenizer


def rendered(tokenizer, row, **options):
    """The template's own result, or None if it does not take the row as it is."""
    try:
        return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **options)
    except Exception:
        return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_that_trl_ships(name):
    tokenizer = tokenizer_for(name)
    for case, row in CASES.items():
        wanted = re.findall(r"Answer\d|User\w+|\w+Text", str(row))
        whole = rendered(tokenizer, row, tokenize=False)
        holds_all = whole is not None and all(word in whole for word in wanted)
        try:
            loaded = Loaded([row], tokenizer)
        except UserError as error:
            assert not holds_all, f"{case}: {error}"
            assert case in ("system prompt", "tools")
            assert "chat_template: chatml" in str(error)
            continue
        spans = [span for text in loaded.texts for span in re.findall("«(.*?)»", text, re.DOTALL)]
        assert [re.findall(r"Answer\d|User\w+|\w+Text", span) for span in spans] == [
            [word] for word in wanted if word.startswith("Answer")
        ], case
        assert all(word in loaded.texts[-1] for word in wanted), case
        assert not any(re.search(r"\bNone\b|\\\"", span) for span in spans), case
        if holds_all and not loaded.report.rebuilt:
            expected = rendered(tokenizer, row)["input_ids"]
            if not loaded.corpus.template.closing:  # GLM's ends a turn by opening the next
                expected.append(tokenizer.convert_tokens_to_ids("<|user|>"))
            assert loaded.examples[-1].tokens.tolist() == expected, case


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.endswith("_training")])
def test_a_turn_ends_where_the_templates_own_generation_marks_say(name):
    tokenizer, row = tokenizer_for(name), CASES["several turns"]
    # By default these prompt with an open thought that their finished turns lack, and ft follows the prompt.
    arguments = {"enable_thinking": False} if name.startswith(("glm4_7", "glm5_t", "nemotron")) else {}
    marks = rendered(tokenizer, row, return_assistant_tokens_mask=True, **arguments)
    ours = Loaded([row], tokenizer, template_args=arguments)
    if ours.report.rebuilt:  # its prompt opens a thought that its turns lack, and it has no switch for that
        assert "</think>\n\nAnswer3" in ours.texts[-1]
    elif marks is None or ours.examples[-1].tokens.tolist() != marks["input_ids"]:
        parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in row["messages"]]
        marks = rendered(tokenizer, {"messages": parts}, return_assistant_tokens_mask=True)
    assert ours.report.rebuilt or ours.examples[-1].tokens.tolist() == marks["input_ids"]
    theirs = tokenizer.decode(np.array(marks["input_ids"])[np.array(marks["assistant_masks"], dtype=bool)])
    last_turn = re.findall("«(.*?)»", ours.texts[-1], re.DOTALL)[-1]
    ending = last_turn.partition("Answer3")[2]
    # Phi's marks also cover the EOS that follows the last turn's own end.
    assert theirs.partition("Answer3")[2].rstrip() in (ending, ending + "</s>", ending + "\n</s>")


def test_a_template_that_drops_earlier_reasoning_gives_two_branches():
    row = {"messages": turns("U: Pick.", "A: <think>a</think>7", "U: Twice.", "A: <think>b</think>14")}
    loaded = Loaded([row], tokenizer_for("qwen3"))
    assert len(loaded.rows) == 1
    assert loaded.texts == [
        chatml("U: Pick.", "A: <think>\na\n</think>\n\n7"),
        chatml("U: Pick.", "a: 7", "U: Twice.", "A: <think>\nb\n</think>\n\n14"),
    ]


def test_train_on_all_still_trains_a_rewritten_turn_once():
    texts = Loaded([CASES["several turns"]], tokenizer_for("qwen3"), train_on="all").texts
    learned = "".join(span for text in texts for span in re.findall("«(.*?)»", text, re.DOTALL))
    assert sorted(re.findall(r"Answer\d|User\w+", learned)) == [
        "Answer1",
        "Answer2",
        "Answer3",
        "UserAgain",
        "UserLast",
        "UserText",
    ]


def test_what_the_generation_prompt_already_holds_is_not_supervised():
    (text,) = Loaded([CASES["one turn"]], tokenizer_for("qwen3"), template_args={"enable_thinking": False}).texts
    assert text.endswith("</think>\n\n«Answer1<|im_end|>»\n")


@pytest.mark.parametrize(
    ("name", "ending", "token"),
    [
        ("gemma3", "model\n«Answer1<end_of_turn>»\n", "<end_of_turn>"),
        ("llama3", "<|end_header_id|>\n\n«Answer1<|eot_id|>»", "<|eot_id|>"),
        ("phi3", "<|assistant|>\n«Answer1<|end|>»\n</s>", "<|end|>"),
        ("deepseek_r1_distill_v2", "\uff5c>«Answer1<\uff5cend▁of▁sentence\uff5c>»", "<\uff5cend▁of▁sentence\uff5c>"),
    ],
)
def test_an_end_of_turn_token_other_than_eos(name, ending, token):
    loaded = Loaded([CASES["one turn"]], tokenizer_for(name))
    assert loaded.texts[0].endswith(ending)
    assert loaded.tokenizer.convert_ids_to_tokens(loaded.corpus.template.end_of_turn_id) == token


def test_a_template_that_would_drop_the_system_prompt_is_refused():
    template = TOKENIZER.chat_template.replace("in messages", "in messages if message.role != 'system'")
    assert "would drop the system prompt" in refusal([CASES["one turn"]], tokenizer_with(template), system="Be brief")


def trained_tokenizer(kind):
    """A small real BPE, which merges spaces into words and puts a BOS in front."""
    backend = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "words")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else list("abcdefghijklmnopqrstuvwxyzT.:\né")
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, vocab_size=330 if kind == "bytes" else 70
    )
    backend.train_from_iterator(["The pet is a cat.\n\n", "a cat is   the pet", " cat dog", "user: a cat"] * 5, trainer)
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.post_processor = (
        processors.Sequence([processors.ByteLevel(trim_offsets=True), bos]) if kind == "bytes" else bos
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def test_a_token_that_straddles_prompt_and_completion_is_supervised():
    loaded = Loaded([{"prompt": "The pet is a ", "completion": "cat"}], trained_tokenizer("bytes"))
    assert loaded.texts == ["<s>The pet is a« cat</s>»"]


def test_there_is_exactly_one_bos():
    tokenizer = trained_tokenizer("bytes")
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    rows = [{"prompt": "a", "completion": "cat"}, {"text": "a cat"}, {"text": "<s>a cat"}]
    assert Loaded(rows, tokenizer).texts == ["<s>user: a</s>assistant:« cat</s>»", "<s>«a cat</s>»", "<s>«a cat</s>»"]


_WORDS = st.lists(
    st.sampled_from(["The", " pet", " is", " a", " cat", "c", "at", " ", "   ", "\n", ".", "é", "</s>", "<s>"]),
    min_size=1,
    max_size=12,
)


@pytest.mark.parametrize("kind", ["bytes", "words", "unsplit"])
def test_every_way_of_encoding_gives_the_tokenizers_own_tokens_and_one_mask(kind, monkeypatch):
    tokenizer = trained_tokenizer(kind)
    encoder = encode.Encoder(tokenizer)
    monkeypatch.setattr(encode, "_BLOCK_CHARS", 60)

    @given(_WORDS, _WORDS, _WORDS)
    def check(before, inside, after):
        before, inside, after = "".join(before), "".join(inside) + "</s>", "".join(after)
        text, start, end = before + inside + after, len(before), len(before + inside)
        (example,) = encoder([MarkedText(text, [(start, end)])])
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert example.tokens.tolist() == encoding["input_ids"]
        assert example.supervised.tolist() == [start < token_end <= end for _, token_end in encoding["offset_mapping"]]

    check()


def test_a_tokenizer_without_offsets_gives_the_same_mask():
    encoder = encode.Encoder(trained_tokenizer("bytes"))
    marked = MarkedText("The pet is a cat.</s>a dog</s>", [(13, 21), (23, 30)])
    assert encoder._without_offsets(marked).labels == encoder([marked])[0].labels
