import json
import shutil
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from ft.engine.core.events import Stepped
from ft.engine.model.source import SourceModel
from ft.errors import RunError
from ft.tools.export import shards, verify
from ft.tools.export.adapter import WeightAdapter
from tests.engine.data.rows import turns
from tests.shipping import LEARNING, asking, command, load_plainly, refusal, ticket_data
from tests.support import TOKENIZER, Run, plain_model, save_adapter, write_jsonl

STRONG = {"learning_rate": 2e-2}
INPUTS = torch.tensor([TOKENIZER.encode("<|im_start|>user\nTicket 3?<|im_end|>")])
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


@torch.no_grad()
def logits(model, inputs=INPUTS):
    return model(input_ids=inputs).logits


def exported(run="run", *options):
    exported.shown = command("export", run, "--format", "merged", "--out", "out", *options).stdout
    return load_plainly("out")


def assert_same_logits(model, reference, inputs=INPUTS):
    torch.testing.assert_close(logits(model, inputs), logits(reference, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {}),
        ("llama", {"rslora": True}),
        ("llama", {"dora": True}),
        ("llama", False),
        ("llama", {"targets": ["q_proj", "embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("gpt2", {"dora": True}),
        ("qwen2", {"train_tokens": ["<|im_end|>"]}),
        ("qwen2", {"targets": ["v_proj", "lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("gemma3", {}),
        ("mixtral", {"targets": ["q_proj", "w1", "w2", "w3"]}),
        ("qwen3_moe", {}),
    ],
)
def test_plain_transformers_gets_the_logits_of_base_plus_adapter(tiny, name, lora):
    run = Run(tiny(name), lora=lora, train=STRONG)
    merged = exported()
    assert_same_logits(merged, plain_model(tiny(name), run.model) if lora is not False else plain_model(run.model))
    assert (logits(merged) - logits(plain_model(tiny(name)))).abs().max() > 0.1
    assert "logits differ from" in exported.shown
    is_parted = lora and ("lm_head" in lora.get("targets", []) or "embed_tokens" in lora.get("modules_to_save", []))
    assert merged.config.tie_word_embeddings == (
        AutoConfig.from_pretrained(tiny(name)).tie_word_embeddings and not is_parted
    )


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_added_tokens_are_in_the_weights_and_the_tokenizer(tiny, name):
    run = Run(tiny(name), model={"add_tokens": ["Ticket", "<unseen>"]}, train=STRONG)
    merged, tokenizer = exported(), AutoTokenizer.from_pretrained("out")
    inputs = torch.tensor([tokenizer.encode("Ticket 3?<unseen>a")])
    assert (inputs.shape[1], merged.config.vocab_size) == (6, len(tokenizer))
    assert_same_logits(merged, load_plainly(run.model), inputs)


def test_a_chain_is_one_model_even_when_the_earlier_run_and_the_data_are_gone(moved, tiny):
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 4)
    run = Run(moved.absolute(), method="dpo", data={"train": pairs})
    shutil.rmtree(moved)
    pairs.unlink()
    assert_same_logits(exported(), plain_model(tiny("wide"), run.model))


def test_an_adapter_from_elsewhere_on_a_sharded_checkpoint_with_bare_names(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    model.transformer.save_pretrained("base", max_shard_size="30KB")
    TOKENIZER.save_pretrained("base")
    adapter = save_adapter("base", rank_pattern={"c_fc": 2}, alpha_pattern={"c_attn": 30}, fan_in_fan_out=True)
    run = Run(Path("base").absolute(), lora={"start_from": adapter}, train={"max_steps": 1})
    assert_same_logits(exported(), plain_model("base", run.model))


@needs_bitsandbytes
@pytest.mark.parametrize(("bits", "is_stored"), [("4bit", False), ("4bit", True), ("8bit", False), ("8bit", True)])
def test_a_quantized_run_gives_16_bit_weights_and_says_which_base(tiny, bits, is_stored):
    import bitsandbytes

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, f"load_in_{bits}": True}
    quantized = AutoModelForCausalLM.from_pretrained(
        tiny("wide"), quantization_config=BitsAndBytesConfig(**options), device_map={"": "cpu"}
    )
    quantized.save_pretrained("stored")
    TOKENIZER.save_pretrained("stored")
    base = Path("stored").absolute() if is_stored else tiny("wide")
    run = Run(base, model={} if is_stored else {"quantize": bits}, train=STRONG)
    rounded = plain_model(tiny("wide"))
    for name, layer in quantized.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            rounded.get_submodule(name).weight.data = weight
        elif isinstance(layer, bitsandbytes.nn.Linear8bitLt):
            rounded.get_submodule(name).weight.data = layer.weight.data * layer.weight.SCB[:, None] / 127
    exported()
    assert "dequantized" in exported.shown and "dequantized" in Path("out/README.md").read_text()
    assert {each.dtype for each in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert "quantization_config" not in Path("out/config.json").read_text()
    exact = "--overwrite", "--dtype", "float32"
    assert_same_logits(exported("run", *exact), PeftModel.from_pretrained(rounded, run.model))
    assert_same_logits(exported("run", *exact, "--base", tiny("wide")), plain_model(tiny("wide"), run.model))
    assert "unquantized" in exported.shown


def test_the_weights_are_as_wide_as_the_run_and_its_base(tiny):
    load_plainly(tiny(), dtype=torch.bfloat16).save_pretrained("narrow")
    TOKENIZER.save_pretrained("narrow")
    for base, dtype, width in ((tiny(), "bfloat16", 4), ("narrow", "float32", 4), ("narrow", "bfloat16", 2)):
        Run(base, model={"dtype": dtype}, train={"max_steps": 1})
        exported("run", "--overwrite")
        assert AutoModelForCausalLM.from_pretrained("out").dtype.itemsize == width
        assert {each.itemsize for each in load_file("out/model.safetensors").values()} == {width}


def test_the_text_part_of_a_multimodal_model(tiny):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
    }
    text = AutoConfig.from_pretrained(tiny("gemma3")).to_dict() | {"final_logit_softcapping": None}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=1)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    TOKENIZER.save_pretrained("base")
    run = Run("base", train=STRONG)
    assert_same_logits(exported(), plain_model("base", run.model))
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()


def test_only_one_shard_is_in_memory(sorter, tiny, monkeypatch):
    alive, most, cast = [], [], shards.cast

    def watched(*arguments):
        alive.append(weakref.ref(tensor := cast(*arguments)))
        most.append(sum(each().nbytes for each in alive if each() is not None))
        return tensor

    monkeypatch.setattr(shards, "SHARD_BYTES", 70_000)
    monkeypatch.setattr(shards, "cast", watched)
    monkeypatch.setattr(verify, "_where_it_fits", lambda *unused: None)
    assert_same_logits(exported(sorter.folder), plain_model(tiny("wide"), sorter.model))
    assert (
        max(most)
        <= 140_000
        < json.loads(Path("out/model.safetensors.index.json").read_text())["metadata"]["total_size"] / 3
    )
    assert "not made" in exported.shown


def test_a_wrong_merge_is_caught_and_leaves_the_earlier_export(sorter, monkeypatch):
    exported(sorter.folder)
    before, apply = Path("out/model.safetensors").read_bytes(), WeightAdapter.__call__
    skipping = lambda own, name, weight: weight if "1.mlp.up" in name else apply(own, name, weight)  # noqa: E731
    monkeypatch.setattr(WeightAdapter, "__call__", skipping)
    with pytest.raises(RunError, match="logits differ"):
        exported(sorter.folder, "--overwrite")
    assert Path("out/model.safetensors").read_bytes() == before
    assert {each.name for each in Path().iterdir()} <= {"out", ".cache"}


def test_an_old_checkpoints_attention_mask_is_left_out(tiny):
    base = Path(shutil.copytree(tiny("gpt2"), "base"))
    weights = load_file(tiny("gpt2") / "model.safetensors")
    save_file(weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}, base / "model.safetensors")
    Run("base", train={"max_steps": 1})
    exported()
    assert load_file("out/model.safetensors").keys() == weights.keys()


def test_a_checkpoint_of_a_stopped_run_is_the_model_at_that_step(tiny):
    def stop(event):
        if isinstance(event, Stepped) and event.step == 3:
            raise KeyboardInterrupt

    for lora in ({}, False):
        blocks = {"model": {"add_tokens": ["Ticket"]}, "lora": lora}
        shorter = Run(tiny(), **blocks, train={"max_steps": 2}, output="shorter")
        with pytest.raises(KeyboardInterrupt):
            Run(tiny(), **blocks, train={"max_steps": 9, "save_every": 1, "keep_checkpoints": 9}, on=stop)
        assert "--checkpoint STEP" in refusal("export", "run")
        assert "1, 2" in refusal("export", "run", "--checkpoint", 7)
        assert_same_logits(exported("run", "--checkpoint", 2, "--overwrite"), load_plainly(shorter.model))
        assert len(AutoTokenizer.from_pretrained("out").encode("Ticket")) == 1
        assert "for 2 steps" in Path("out/README.md").read_text()


def test_a_changed_model_is_pointed_out_and_a_broken_one_refused(moved):
    with (moved / "model/adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
        file.flush()
        assert "--accept-changes" in refusal("export", moved, "--no-check", "--out", "out")
        assert "does not match its checksum" in command("export", moved, "--accept-changes", "--out", "out").stderr
        file.truncate(1000)
    for name in ("export", "eval", "chat"):
        assert "sorter/model" in refusal(name, moved)


def test_a_weight_that_is_not_in_the_bases_files_is_not_passed_over(tiny):
    base = Path(shutil.copytree(tiny(), "base")).absolute()
    Run(base, train={"max_steps": 1})
    weights = {key: each for key, each in load_file(base / "model.safetensors").items() if "0.mlp.up" not in key}
    save_file({key: each.clone() for key, each in weights.items()}, "less.safetensors")
    Path("less.safetensors").replace(base / "model.safetensors")
    with pytest.raises(RunError, match=r"layers\.0\.mlp\.up_proj"):
        exported("run", "--no-check", "--accept-changes")
    assert "does not fit" in refusal("export", "run", "--base", tiny("wide"))
    shutil.rmtree(base)
    assert "is gone" in refusal("export", "run")


def test_nothing_is_replaced_unasked_and_users_files_never(sorter, monkeypatch):
    Path("out").mkdir()
    exported(sorter.folder)
    monkeypatch.setattr(SourceModel, "read", None)  # the refusals come before any work
    assert "--overwrite" in refusal("export", sorter.folder, "--out", "out")
    Path("out/notes.txt").write_text("mine")
    for out, cause in (("out", "notes.txt"), (sorter.model, "not from an export"), ("out/notes.txt", "is a file")):
        assert cause in refusal("export", sorter.folder, "--out", out, "--overwrite")
    assert "--format gguf" in refusal("export", sorter.folder, "--quantize", "q8_0")


def test_the_export_renders_and_stops_as_training_did_with_no_options(tiny):
    Path("own.jinja").write_text(
        " >{% for each in messages %}{{ marks.open }}{{ each.role }}:{{ each.content }}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}{{ marks.open }}assistant:{% endif %}"
    )
    model = {"chat_template": "own.jinja", "add_tokens": ["<|over|>"], "template_args": {"marks": {"open": '"%}é'}}}
    Run(tiny("wide"), model=model, data=ticket_data("."), train=LEARNING)
    Path("own.jinja").unlink()
    merged, tokenizer = exported(), AutoTokenizer.from_pretrained("out")
    rendered = tokenizer.apply_chat_template(turns("U: a"), tokenize=False)
    assert rendered == ' >"%}ésystem:Sort it.<|over|>"%}éuser:a<|over|>'
    inputs = tokenizer.apply_chat_template(asking("box 1"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(merged.generate(**inputs, max_new_tokens=20)[0]).endswith("assistant:post<|over|>")


def test_the_card_has_base_recipe_data_and_evaluation_and_nothing_private(sorter, moved, tiny):
    exported(moved)
    assert f"to {sorter.evaluations[-1]['eval_loss']:.4f}" in Path("out/README.md").read_text()
    command("eval", moved)
    exported(moved, "--overwrite")
    card = ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == "text-generation"
    for part in ("`wide`", "learning_rate: 0.004", "`tickets.csv`", "Rows: 32", "8 held out", "| 0.0% | 100.0% |"):
        assert part in card.text
    everything = b"".join(file.read_bytes() for file in Path("out").iterdir())
    assert str(tiny().parents[1]).encode() not in everything
    assert b"box 1" not in everything


def test_a_system_prompt_cannot_leave_its_fence_in_the_card(tiny):
    from markdown_it import MarkdownIt

    system = "a\n```\n<script>b</script>\n````\n# c"
    Run(tiny(), data={"system": system, "train": write_jsonl("`<b>`.jsonl", [{"prompt": "a", "completion": "b"}])})
    exported("run", "--no-check")
    html = MarkdownIt().render(ModelCard.load("out/README.md").text)
    assert "&lt;script&gt;" in html
    assert not any(part in html for part in ("<script>", "<b>", "<h1>c"))
