"""`ft init --from`. The files are made up, in each tool's style."""

import json
import re
from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import ft
from ft.cli.app import app
from ft.errors import UserError
from ft.recipes.foreign_keys import KEYS, TOOLS
from ft.recipes.load import load_recipe
from ft.recipes.shape import shapes_at
from ft.tools.convert.convert import convert, write_converted
from ft.tools.convert.tables import with_tables
from tests.properties import given, st
from tests.support import CHATS, ROOT, Stored, method_blocks, write_chats, write_jsonl

AXOLOTL = """
base_model: org/model
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: true
chat_template: chatml
datasets:
  - path: org/chats
    type: chat_template
    split: train[:500]
    field_messages: turns
    message_property_mappings: {role: from, content: value}
  - path: org/books
    name: old
    type: completion
    field: page
    weight: 0.5
val_set_size: 0.05
output_dir: ./outputs/one
adapter: qlora
lora_model_dir:
sequence_len: 4096
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
wandb_project:
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 2
optimizer: adamw_bnb_8bit
learning_rate: 2e-4
cosine_min_lr_ratio: 0.1
bf16: auto
gradient_checkpointing: true
flash_attention: true
warmup_ratio: 0.1
evals_per_epoch: 4
neftune_noise_alpha: 5
special_tokens:
  pad_token: <pad>
"""
LLAMA_FACTORY = """
model_name_or_path: org/model
stage: dpo
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: q_proj, v_proj
pref_beta: 0.3
pref_ftx: 0.1
dataset: mine,theirs,unknown
template: llama3
max_samples: 1000
plot_loss: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
lr_scheduler_type: constant
warmup_ratio: 0.1
bf16: true
val_size: 0.1
eval_strategy: steps
eval_steps: 500
report_to: none
"""


def converted(text, method=None, name="theirs.yaml"):
    Path(name).write_text(text if isinstance(text, str) else yaml.safe_dump(json.loads(json.dumps(text, default=str))))
    notices = []
    (out := Path("ours.yaml")).unlink(missing_ok=True)
    write_converted(Path(name), method, out, notices.append)
    values = yaml.safe_load(out.read_text())
    values.pop("FILL_IN", None)
    return ft.Recipe.model_validate(values), [each.text for each in notices]


def warned(notices):
    return [found[1] for text in notices if (found := re.match(r"Warning: .*?`([\w.]+)", text))]


def test_an_axolotl_file():
    recipe, notices = converted(AXOLOTL)
    assert recipe.model.model_dump(exclude_defaults=True) == {
        "name": "org/model",
        "quantize": "4bit",
        "chat_template": "chatml",
    }
    assert recipe.data.model_dump(exclude_defaults=True) == {
        "train": [
            {"path": "org/chats", "split": "train[:500]", "columns": {"messages": "turns"}},
            {"path": "org/books", "subset": "old", "sample": 0.5, "columns": {"text": "page"}},
        ],
        "eval": 0.05,
        "max_length": 4096,
        "overflow": "drop",
    }
    lora = {"r": 32, "alpha": 16, "dropout": 0.05, "experts": False, "train_tokens": []}
    assert recipe.lora.model_dump(exclude_defaults=True) == lora
    train = {"epochs": 2, "learning_rate": 2e-4, "min_learning_rate": 2e-5, "warmup": 0.1, "optimizer": "adamw_8bit"}
    assert recipe.train.model_dump(exclude_defaults=True, exclude={"ship"}) == train | {"seed": 42}
    assert recipe.train.ship == "last"
    assert (recipe.train.batch_size, recipe.output) == (8, "outputs/one")
    assert warned(notices) == ["neftune_noise_alpha"]
    assert "theirs.yaml:39" in notices[0]


def test_a_rate_for_polora_is_brought_to_adamws_scale():
    recipe, notices = converted(AXOLOTL.replace("adamw_bnb_8bit", "polora").replace("2e-4", "3e-2"))
    train = recipe.train
    assert (train.optimizer, train.learning_rate, train.min_learning_rate) == ("polora", 2e-4, 2e-5)
    assert any("check it with `ft sweep`" in text for text in notices)


def test_a_llama_factory_file_and_its_index_of_data():
    Path("data").mkdir()
    columns = {"messages": "dialog", "chosen": "good", "rejected": "bad"}
    index = {
        "mine": {"file_name": "mine.json", "formatting": "sharegpt", "ranking": True, "columns": columns},
        "theirs": {"hf_hub_url": "org/pairs", "split": "clean", "columns": {"prompt": "ask", "query": "about"}},
    }
    Path("data/dataset_info.json").write_text(json.dumps(index))
    recipe, notices = converted(LLAMA_FACTORY)
    assert [each.model_dump(exclude_defaults=True) for each in recipe.data.train] == [
        {"path": "data/mine.json", "columns": columns},
        {"path": "org/pairs", "split": "clean", "columns": {"prompt": "{ask}{if ask, about}\n{endif}{about}"}},
        {"path": "FILL_IN_unknown.jsonl"},
    ]
    assert (recipe.method, recipe.dpo.beta, recipe.model.dtype) == ("dpo", 0.3, "bfloat16")
    assert (recipe.lora.r, recipe.lora.alpha, recipe.lora.targets) == (4, 8, ["q_proj", "v_proj"])
    assert (recipe.data.max_length, recipe.data.overflow, recipe.data.max_rows) == (2048, "balance", 1000)
    train = recipe.train
    assert (train.epochs, train.batch_size, train.scheduler, train.warmup, train.eval_every) == (
        3,
        8,
        "constant",
        0,
        500,
    )
    assert warned(notices) == ["template", "pref_ftx"]
    assert "FILL_IN_unknown.jsonl" in notices[-1]


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "grpo", "reward", "distill"])
def test_where_a_trl_file_is_silent_its_own_defaults_apply(method):
    recipe, _ = converted({"model_name_or_path": "org/model", "dataset_name": "org/rows", "use_peft": True}, method)
    names = {"reward": "RewardConfig", "distill": "DistillationConfig"}
    theirs, lora = getattr(trl, names.get(method, f"{method.upper()}Config"), None), trl.ModelConfig()
    if theirs is None:
        pytest.skip("this TRL has no such trainer")
    theirs, train = theirs(use_cpu=True), recipe.train
    rows = theirs.per_device_train_batch_size // getattr(theirs, "num_generations", 1)
    assert (train.learning_rate, train.epochs, train.batch_size) == (
        theirs.learning_rate,
        theirs.num_train_epochs,
        rows,
    )
    assert (train.scheduler, train.warmup, train.seed) == (theirs.lr_scheduler_type, theirs.warmup_steps, theirs.seed)
    assert recipe.data.max_length == getattr(theirs, "max_length", None)
    assert (recipe.lora.r, recipe.lora.alpha) == (lora.lora_r, lora.lora_alpha)
    assert recipe.lora.dropout == (0 if getattr(theirs, "disable_dropout", False) else lora.lora_dropout)
    if block := getattr(recipe, method, None):
        assert block.beta == theirs.beta
        assert getattr(block, "max_new_tokens", None) == getattr(theirs, "max_completion_length", None)


@pytest.mark.parametrize("corrects", [True, False])
def test_only_a_kl_term_without_bias_correction_is_warned_of(corrects):
    keys = {"model_name_or_path": "org/model", "dataset_name": "org/rows", "beta": 0.1}
    _, notices = converted(keys | {"use_bias_correction_kl": corrects}, "grpo")
    assert ("use_bias_correction_kl" in warned(notices)) != corrects


@pytest.mark.parametrize(
    ("name", "keys", "method"),
    [
        ("a.yaml", {"reward_funcs": ["accuracy_reward"], "beta": 0.1}, "grpo"),
        ("a.yaml", {"desirable_weight": 2, "beta": 0.1}, "kto"),
        ("a.yaml", {"loss_type": "ipo"}, "dpo"),
        ("my-kto.yaml", {"beta": 0.1}, "kto"),
        ("a.yaml", {"packing": True}, "sft"),
    ],
)
def test_a_trl_files_method_is_told_from_its_keys_and_name(name, keys, method):
    assert (
        converted({"model_name_or_path": "org/model", "dataset_name": "org/rows", **keys}, name=name)[0].method
        == method
    )


_ZERO = {"stage": 3, "offload_param": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("tool", "keys", "parallel", "offload"),
    [
        ("Axolotl", {"gradient_checkpointing": True, "context_parallel_size": 1}, "auto", "auto"),
        ("Axolotl", {"activation_offloading": "disk", "layer_offloading": True}, "auto", "all"),
        ("Axolotl", {"fsdp_config": {"fsdp_offload_params": True}, "load_in_4bit": True}, "fsdp", "weights"),
        ("Axolotl", {"dp_shard_size": 4, "context_parallel": {"size": 2}}, {"fsdp": 4, "context": 2}, "auto"),
        ("Axolotl", {"dp_shard_size": 2, "expert_parallel_size": 2}, {"fsdp": 4, "expert": 2}, "auto"),
        ("Axolotl", {"tensor_parallel_size": 2, "load_in_4bit": True}, "auto", "auto"),
        ("Axolotl", {"adapter": None, "optimizer": "adafactor", "deepspeed": "zero3.json"}, "auto", "auto"),
        ("LLaMA-Factory", {"deepspeed": "zero3.json", "use_unsloth_gc": True}, "fsdp", "all"),
        ("LLaMA-Factory", {"deepspeed": "zero2.json"}, "auto", "auto"),
        ("LLaMA-Factory", {"deepspeed": "zero2.json", "finetuning_type": "full"}, "auto", "weights"),
        ("LLaMA-Factory", {"deepspeed": "elsewhere.json"}, "auto", "auto"),
        ("TRL", {"fsdp": "full_shard auto_wrap offload", "use_peft": True}, "fsdp", "weights"),
        ("TRL", {"fsdp": "no_shard", "activation_offloading": True}, "auto", "activations"),
        ("TRL", {"parallelism_config": {"dp_replicate_size": 2, "tp_size": 4}}, {"ddp": 2, "tensor": 4}, "auto"),
    ],
    ids=str,
)
def test_offloading_and_splits_are_translated(tool, keys, parallel, offload):
    Path("zero3.json").write_text(json.dumps({"zero_optimization": _ZERO, "optimizer": {"params": {"lr": "auto"}}}))
    Path("zero2.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    )
    recipe, notices = converted(their_file(tool, "sft", "org/model") | keys, "sft")
    assert (recipe.engine.parallel, recipe.engine.offload) == (parallel, offload)
    assert not set(warned(notices)) & set(keys)


def test_a_rate_that_deepspeed_sets_is_left_to_the_user():
    theirs = their_file("TRL", "sft", "org/model") | {"deepspeed": {"optimizer": {"params": {"lr": 0.5}}}}
    assert warned(converted(theirs, "sft")[1]) == ["deepspeed"]


def their_file(tool, method, base):
    """A small job of this method, on files that are at hand."""
    rows = method_blocks(method).get("data", {}).get("train") or write_chats()
    Path("rewards.py").write_text("def odd(completion_ids, **_):\n    return [sum(x) % 7 for x in completion_ids]\n")
    common = {"max_steps": 3, "learning_rate": 3e-3, "output_dir": "run", "bf16": False, "weight_decay": 0.1}
    grpo = {"reward_funcs": ["rewards.odd"], "num_generations": 2, "max_completion_length": 4}
    if tool == "Axolotl":
        kinds = {"sft": {}, "reward": {"reward_model": True}, "grpo": {"rl": "grpo", "trl": grpo}}
        own = {"base_model": base, "datasets": [{"path": rows, "type": "chat_template"}], "micro_batch_size": 2}
        return common | own | {"adapter": "lora", "sequence_len": 128} | kinds.get(method, {"rl": method})
    common |= {"model_name_or_path": base, "per_device_train_batch_size": 2}
    if tool == "LLaMA-Factory":
        columns = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected", "response": "completion"}
        entry = {"columns": columns | {"kto_tag": "label"}}
        entry = {"formatting": "sharegpt", "columns": {"messages": "messages"}} if method == "sft" else entry
        Path("dataset_info.json").write_text(json.dumps({"mine": {"file_name": rows.name, **entry}}))
        return common | {
            "dataset": "mine",
            "dataset_dir": ".",
            "cutoff_len": 128,
            "stage": {"reward": "rm"}.get(method, method),
        }
    kinds = {"grpo": grpo, "distill": {"teacher_model_name_or_path": base, "max_completion_length": 4}}
    own = {"datasets": [{"path": "json", "data_files": rows}], "use_peft": True, "lora_dropout": 0}
    return common | own | kinds.get(method, {"max_length": 128})


@pytest.mark.parametrize(
    ("tool", "method"),
    [
        *(("Axolotl", method) for method in ("sft", "dpo", "kto", "grpo", "reward")),
        *(("LLaMA-Factory", method) for method in ("sft", "dpo", "kto", "reward")),
        *(("TRL", method) for method in ("grpo", "distill")),
    ],
)
def test_each_tools_file_for_each_method_trains(tiny, tool, method):
    recipe, _ = converted(their_file(tool, method, tiny()) | {"max_steps": 1}, method if tool == "TRL" else None)
    assert recipe.method == method
    assert ft.run("ours.yaml").status == "finished"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("method", "rows", "keys"),
    [
        ("sft", [{"messages": chat} for chat in CHATS], {"gradient_accumulation_steps": 2, "max_length": 40}),
        ("sft", [{"prompt": f"{x} + 1 =", "completion": f" {x + 1}"} for x in range(8)], {"warmup_steps": 1}),
        ("sft", [{"text": "To be " * x} for x in range(1, 8)], {"use_peft": False, "lr_scheduler_type": "cosine"}),
        ("dpo", None, {"beta": 0.5, "lora_dropout": 0.3}),
        ("kto", None, {"desirable_weight": 2.0, "per_device_train_batch_size": 3}),
        (
            "reward",
            None,
            {"lora_task_type": "SEQ_CLS", "pad_token": "<|im_start|>", "lora_target_modules": ["up_proj"]},
        ),
    ],
)
def test_the_first_losses_equal_trls_own(tiny, method, rows, keys):
    theirs = their_file("TRL", method, tiny()) | {"train_sampling_strategy": "sequential", **keys}
    data = write_jsonl("own.jsonl", rows) if rows else theirs["datasets"][0]["data_files"]
    converted(theirs | {"datasets": [{"path": "json", "data_files": data}]}, method)
    name = "Reward" if method == "reward" else method.upper()
    parser = trl.TrlParser((trl.DatasetMixtureConfig, getattr(trl, f"{name}Config"), trl.ModelConfig))
    more = ["--use_cpu", "--logging_steps", "1", "--output_dir", "peer", "--save_strategy", "no", "--disable_tqdm", "1"]
    _, config, settings = parser.parse_args_and_config(["--config", "theirs.yaml", *more])
    if method == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(tiny())
    dataset = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    if method == "kto":  # as TRL is about to
        write_jsonl(data, dataset.shuffle(seed=config.seed))
    overrides = ["engine.device=cpu", "train.shuffle=false"]
    if adapter := trl.get_peft_config(settings):
        (model := get_peft_model(model, adapter)).save_pretrained("start")
        overrides.append("lora.start_from=start")
    ft.run(load_recipe("ours.yaml", overrides))
    trainer = type("Quiet", (getattr(trl, f"{name}Trainer"),), {"_send_telemetry": lambda self: None})(
        model=model,
        args=config,
        train_dataset=dataset,
        processing_class=AutoTokenizer.from_pretrained(tiny()),
    )
    trainer.train()
    expected = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert [line["loss"] for line in Stored().steps] == pytest.approx(expected, rel=2e-4)


BASES = {"Axolotl": "base_model", "LLaMA-Factory": "model_name_or_path", "TRL": "model_name_or_path"}
MARKS = {
    "Axolotl": {"adapter": "lora"},
    "LLaMA-Factory": {"stage": "sft", "template": "chatml"},
    "TRL": {"use_peft": True},
}
VALUES = st.sampled_from(
    [None, True, False, 0, 1, 2, 0.5, -1, "", "no", "text", "a/b", ["x"], [1], {"x": 1}, [{"path": "a/b"}]]
)


@given(st.sampled_from(TOOLS), st.sampled_from([None, "dpo", "grpo"]), st.data())
def test_any_file_is_refused_clearly_or_has_every_key_accounted_for(tool, method, data):
    names = sorted({name.partition(".")[0] for each in KEYS.values() for name in each.of(tool)} | {"unheard_of", "trl"})
    values = {BASES[tool]: "org/model", **MARKS[tool]} | data.draw(
        st.dictionaries(st.sampled_from(names), VALUES, max_size=4)
    )
    Path("theirs.yaml").write_text(yaml.safe_dump(values))
    try:
        conversion = convert(Path("theirs.yaml"), method, Path("ours.yaml"))
    except UserError as error:
        assert str(error).startswith("theirs.yaml")
        return
    listed = " ".join([conversion.sheet.text([]), *conversion.not_needed, *conversion.not_supported])
    assert [name for name in values if name not in listed] == []
    ft.Recipe.model_validate(conversion.sheet.values())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("base_model: a/b\nrl: orpo\n", "theirs.yaml:2: rl: ft has no method `orpo`"),
        ("base_model: a/b\nmicro_batch_size: four\n", "theirs.yaml:2: micro_batch_size: 'four' is not valid"),
        ("base_model: a/b\nadapter: lora\nlora_dropout: 2\n", "theirs.yaml:3: lora.dropout"),
        ("model: a/b\ndata: c/d\n", "an ft recipe already"),
        ("model_name_or_path: a/b\nstage: dpo\ndataset: c\npref_loss: simpo\n", "no method `simpo`"),
        ("model_name_or_path: a/b\ntemplate: qwen\nexport_dir: out\n", "for exporting a model, and trains nothing"),
        ("model_name_or_path: a/b\ntemplate: qwen\n", "for inference"),
        ("model_name_or_path: a/b\nstage: sft\neval_dataset: c\ndo_predict: true\n", "for prediction"),
        ("model: a/b\ntemplate: qwen\ntrain_dataset: c.yaml\n", "LLaMA-Factory's v1 trainer"),
        ("name: build\non: push\n", "not a file for Axolotl"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(text, words):
    with pytest.raises(UserError, match=words):
        converted(text)
    assert not Path("ours.yaml").exists()


def test_run_points_to_the_command_which_replaces_nothing():
    Path("their file.yml").write_text(AXOLOTL)
    with pytest.raises(UserError, match=r"a file for Axolotl.*\n.*ft init --from 'their file.yml'"):
        load_recipe("their file.yml")
    first, second = (CliRunner().invoke(app, ["init", "--from", "their file.yml"]) for _ in range(2))
    assert (first.exit_code, "already exists" in str(second.exception)) == (0, True)
    assert "multiply by your number of GPUs" in Path("their file.ft.yaml").read_text()


def test_the_tables_in_the_docs_are_current_and_name_our_keys():
    page = (ROOT / "docs/migrating.md").read_text()
    assert page == with_tables(page), "run `make docs`"
    assert [key for key in KEYS if not shapes_at(tuple(key.split(".")))] == []
