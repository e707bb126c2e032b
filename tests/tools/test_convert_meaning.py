"""A converted recipe learns what its file says, or `ft run` refuses it. The files are made up, in each tool's style."""

import json
import shutil
from pathlib import Path

import pytest

from ft.errors import UserError
from ft.recipes.load import load_recipe
from tests.engine.data.rows import Loaded, marked
from tests.engine.data.test_parts import numbered, numbers
from tests.engine.data.test_templates import tokenizer_for
from tests.support import write_jsonl
from tests.tools.test_convert import converted

AXOLOTL = {"base_model": "org/model", "learning_rate": 1e-4, "datasets": [{"path": "org/rows", "type": "completion"}]}
LORA = AXOLOTL | {"adapter": "lora"}
LLAMA_FACTORY = {"model_name_or_path": "org/model", "stage": "sft", "do_train": True, "dataset": "mine"}
ALPACA_ROWS = [
    {"instruction": "Add.", "input": "1, 2", "output": "3"},
    {"instruction": "Hi", "input": "", "output": "Yo"},
]


def clean(values):
    recipe, notices = converted(values)
    assert notices == []
    return recipe


def read(values, **options):
    clean(values)
    data = load_recipe("ours.yaml").data.model_dump(exclude_unset=True)
    return Loaded(data.pop("train"), **data, **options)


def index(rows=ALPACA_ROWS, **entry):
    write_jsonl("mine.jsonl", rows)
    Path("dataset_info.json").write_text(json.dumps({"mine": {"file_name": "mine.jsonl", **entry}}))


@pytest.mark.parametrize(
    "keys",
    [
        {"neftune_noise_alpha": 5},
        {"unheard_of": 0},
        {"rl": "dpo", "ld_alpha": 0.0},
        {"optimizer": "muon"},
        {"val_set_size": 100},
        {"unfrozen_parameters": ["embed_tokens.weight$[:100]"]},
        {"datasets": [{"path": "org/rows", "type": "chat_template"}], "chat_template": "gemma3"},
        {"adapter": "lora", "lora_target_linear": True, "processor_type": "AutoProcessor"},
    ],
    ids=str,
)
def test_what_is_not_translated_stops_the_run_until_its_line_is_deleted(keys):
    converted(AXOLOTL | keys)
    with pytest.raises(UserError, match=r"ours.yaml:4: FILL_IN"):
        load_recipe("ours.yaml")
    lines = Path("ours.yaml").read_text().splitlines()
    Path("ours.yaml").write_text("\n".join(lines[:3] + lines[4:]))
    load_recipe("ours.yaml")


def test_splits_and_their_slices_give_those_rows():
    numbered("set/train.jsonl", range(10))
    numbered("set/test.jsonl", range(10, 14))
    folder = {"path": "set", "type": "completion"}
    files = {"path": "json", "data_files": ["set/train.jsonl", "set/test.jsonl"], "type": "completion"}
    sliced = [folder | {"split": "train[:90%]"}, folder | {"weight": 0}]
    corpus = read(AXOLOTL | {"datasets": sliced, "test_datasets": [folder | {"split": "train[90%:]"}]}).corpus
    assert (numbers(corpus.train), numbers(corpus.eval)) == (list(range(9)), [9])
    corpus = read(AXOLOTL | {"datasets": [folder], "test_datasets": [folder]}).corpus
    assert (numbers(corpus.train), numbers(corpus.eval)) == (list(range(10)), [10, 11, 12, 13])
    joined = [files | {"split": "train[:1]+train[9:11]"}]
    assert numbers(read(AXOLOTL | {"datasets": joined}).rows) == [0, 9, 10]


def test_a_hub_data_set_keeps_its_files_and_a_corpus_is_streamed():
    entry = {"path": "org/rows", "data_files": "a/b.jsonl", "revision": "v2", "type": "completion"}
    [source] = clean(AXOLOTL | {"datasets": [entry]}).data.train
    assert (source.files, source.revision) == (["a/b.jsonl"], "v2")
    corpus = [{"path": "org/corpus", "name": "en", "skip": 5}]
    [source] = clean(AXOLOTL | {"pretraining_dataset": corpus, "max_steps": 200}).data.train
    assert (source.path, source.subset, source.split, source.stream) == ("org/corpus", "en", "train[5:]", True)


def test_axolotls_prompts_are_written_as_it_writes_them():
    file = str(write_jsonl("rows.jsonl", ALPACA_ROWS))
    task, request = "Below is an instruction that describes a task", "Write a response that appropriately completes"
    assert [
        text.partition("<|")[0] for text in read(AXOLOTL | {"datasets": [{"path": file, "type": "alpaca"}]}).texts
    ] == [
        f"{task}, paired with an input that provides further context. {request} the request.\n\n"
        "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n«3",
        f"{task}. {request} the request.\n\n### Instruction:\nHi\n\n### Response:\n«Yo",
    ]
    own = {"system_prompt": "Be {brief}", "system_format": "[{system}] ", "format": "{instruction} {{x}} {input}:"}
    texts = read(AXOLOTL | {"datasets": [{"path": file, "type": own | {"no_input_format": "{instruction}:"}}]}).texts
    assert [text.partition("<|")[0] for text in texts] == ["[Be {brief}] Add. {x} 1, 2:«3", "[Be {brief}] Hi:«Yo"]


def test_llama_factorys_rows_are_joined_and_sampled_as_it_does():
    columns = {"prompt": "instruction", "query": "input", "response": "output", "history": "past"}
    index([row | {"past": [["A", "B"]]} for row in ALPACA_ROWS], columns=columns, num_samples=9)
    texts = read(LLAMA_FACTORY | {"max_samples": 4}).texts
    assert [text.rpartition("user\n")[2].partition("<|")[0] for text in texts] == ["Add.\n1, 2"] * 2 + ["Hi"] * 2
    assert "«B" in texts[0]
    index([row | {"system": "Unread"} for row in ALPACA_ROWS])
    assert "ignores the column `system`" in converted(LLAMA_FACTORY)[1][0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"lora_target_linear": True}, {"experts": False}),
        ({"lora_target_linear": True, "lora_target_parameters": ["gate_up_proj", "down_proj"]}, {}),
        ({"lora_target_modules": r".*\.[qv]_proj"}, {"targets": [r".*\.[qv]_proj"]}),
        (
            {"lora_target_modules": ["q_proj"], "lora_target_parameters": ["down_proj"], "peft_layers_to_transform": 0},
            {"targets": ["q_proj", "experts.down_proj"], "layers": [0]},
        ),
    ],
)
def test_targets(keys, expected):
    lora = clean(LORA | keys).lora
    assert lora.model_dump(include={"targets", "experts", "layers"}, exclude_defaults=True) == expected


def test_freezing_and_special_tokens():
    index()
    train = clean(LLAMA_FACTORY | {"finetuning_type": "freeze"}).train
    assert (train.only_layers, train.only_modules) == ([-2, -1], [])
    keys = {"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "lm_head"}
    train = clean(LLAMA_FACTORY | {"finetuning_type": "freeze"} | keys).train
    assert (train.only_layers, train.only_modules) == ([0], ["mlp", "lm_head"])
    tokens = {"eos_token": "<end>", "additional_special_tokens": ["<x>"]}
    recipe = clean(AXOLOTL | {"unfrozen_parameters": ["model.layers.1."], "special_tokens": tokens})
    assert recipe.train.only_modules == [r"model\.layers\.1\..*"]
    assert (recipe.model.special_tokens, recipe.model.add_special_tokens) == ({"eos_token": "<end>"}, ["<x>"])


@pytest.mark.parametrize(
    ("template", "model", "ours"),
    [
        ("llama3", "meta-llama/Meta-Llama-3-8B-Instruct", None),
        ("llama3", "meta-llama/Llama-3.1-8B-Instruct", "ours.chat.jinja"),
        ("qwen3", "Qwen/Qwen3-8B", None),
        ("qwen3_nothink", "Qwen/Qwen3-4B-Instruct-2507", None),
        ("qwen3_nothink", "Qwen/Qwen3-8B", "chatml"),
        ("gemma3", "google/gemma-3-1b-it", None),
    ],
)
def test_a_hub_model_is_known_by_its_name(template, model, ours):
    index()
    assert clean(LLAMA_FACTORY | {"template": template, "model_name_or_path": model}).model.chat_template == ours


def test_a_model_in_a_folder_is_known_by_its_template(tiny):
    index()
    values = LLAMA_FACTORY | {"model_name_or_path": shutil.copytree(tiny(), "Meta-Llama-3-8B-Instruct")}
    assert clean(values | {"template": "qwen"}).data.system.startswith("You are Qwen")
    assert "`template: llama3`" in converted(values | {"template": "llama3"})[1][0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("default", "Human: Hi{eos}\nAssistant:«Yo{eos}»\n"),
        (
            "llama3",
            "{bos}<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n«Yo<|eot_id|>»",
        ),
    ],
)
def test_a_template_that_is_not_the_models_own_is_written_beside_the_recipe(template, expected):
    index(ALPACA_ROWS[1:])
    clean(LLAMA_FACTORY | {"template": template, "model_name_or_path": "org/Llama-3.2-1B"})
    tokenizer = tokenizer_for("llama3")
    tokenizer.chat_template = Path("ours.chat.jinja").read_text()
    [example] = Loaded("mine.jsonl", tokenizer).examples
    assert marked(tokenizer, example) == expected.format(bos=tokenizer.bos_token, eos=tokenizer.eos_token)
