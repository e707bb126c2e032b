"""Builds every row of the table in docs/models.md. A fall back would be correct, so no other test would notice it."""

import pkgutil
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from ft.engine.data.pack import micro_batches
from ft.engine.model import families
from ft.engine.model.comparison_inputs import short_rows
from ft.engine.model.experts import experts_in
from ft.engine.model.families.family import Family
from ft.engine.model.families.lookup import family_of, linears_of, part_of
from ft.engine.model.load import load_model
from ft.engine.model.score import score
from ft.engine.plan.sampler import sampler_difference
from ft.engine.plan.verify import Comparison
from ft.tools.tiny import save_tiny_model
from tests.families import FAMILIES
from tests.machines import FakeProbe, card
from tests.pictures import FAMILIES as WITH_PICTURES
from tests.support import DEVICE, ROOT, job_for
from tests.tools.export.test_gguf import needs_llama_cpp

_LINES = re.findall(r"^\| [^|]+ \| (`.*) \|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)[1:]
_ROWS = [line.split(" | ") for line in _LINES]
TABLE = {kind: cells for kinds, *cells in _ROWS for kind in re.findall(r"`(\w+)`", kinds)}
_PARTS = {"norm": "norms", "attention": "attention", "mlp": "MLP", "mixer": "recurrent"}


def row_of(name):
    cells = TABLE[FAMILIES[name][0].removesuffix("_text")]
    return [cell.removesuffix(", experts") for cell in cells] if name == "gemma4" else cells  # it is the dense one


def test_every_family_is_in_the_table_and_has_a_tiny_model():
    files = {each.name for each in pkgutil.iter_modules(families.__path__)} - {"family", "lookup", "gemma3n"}
    files -= set(WITH_PICTURES) - set(TABLE)  # `test_pictures.py` has those
    assert files < set(TABLE) == {kind.removesuffix("_text") for kind, _ in FAMILIES.values()}
    assert family_of(AutoConfig.for_model("gemma3n_text")).overflows_in_float16


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gets_what_the_table_says(tiny, name):
    job = job_for(tiny(name), engine={"cuda_graphs": False})
    model = load_model(job.base, DEVICE, "float32")
    route, called, modules = job.planner.verified(Comparison(model, None)).route, set(), list(model.network.modules())
    parts, is_flat = set(map(part_of, modules)), route.packing != "padded"
    fused = [word for part, word in _PARTS.items() if part in parts]
    fused = ["whole layers"] if all(layer.is_fused_whole for layer in job.planner.model.layers) else fused
    fused += ["experts"] * any(map(experts_in, modules))
    recipe = job.recipe.model_copy(update={"engine": type(job.recipe.engine)()})
    on_gpu = replace(job.planner, recipe=recipe, hardware=card("H100"), probe=FakeProbe(), autotune=lambda *_: None)

    for module in modules:  # the fused forwards are put over these, and fall back to them
        if part_of(module) or experts_in(module):
            module.forward = lambda *args, own=module.forward, **options: called.add(own) or own(*args, **options)
    with model.using(route):
        score(model, next(micro_batches(short_rows(model), route))).sum().backward()
        found = (
            is_flat,
            route.share_prefixes,
            is_flat and on_gpu.provisional().route.graphs,
            is_flat and not sampler_difference(model),
        )
    flat, shared, graphs, sampling = ("yes" if each else "no" for each in found)
    assert [flat, shared, ", ".join(fused) or "none", graphs, sampling] == row_of(name)[:5]
    assert not called and route.chunked_head and route.kernels != "off"
    assert list(model.joined.blocks if route.joined else []) == list(filter(linears_of, modules))


@needs_llama_cpp
def test_the_table_says_which_families_the_gguf_converter_knows(tiny):
    converter = Path(shutil.which("convert_hf_to_gguf.py")).read_text()
    classes = {name: AutoConfig.from_pretrained(tiny(name)).architectures[0] for name in FAMILIES}
    known = {name: "yes" if f'"{each}"' in converter else "no" for name, each in classes.items()}
    assert known == {name: row_of(name)[5] for name in FAMILIES}


def test_an_unknown_family_is_described_by_the_kinds_of_its_layers(tiny):
    settings = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4}
    job = job_for(save_tiny_model(Path("bamba"), "bamba", **settings))
    first, second = job.planner.model.layers
    assert type(family_of(job.base.config)) is Family
    assert (first.has_attention, first.recurrence.state) == (False, 4 * 4 * 16)
    assert (second.has_attention, second.recurrence, second.is_fused_whole) == (True, None, False)
    assert "needs layers of a known family" in job_for(tiny("opt")).provisional_plan.choices["kernels"].reason


def test_facts_are_each_layers_own(tiny):
    def facts(name, field):
        return [getattr(layer, field) for layer in job_for(tiny(name)).planner.model.layers]

    assert facts("gemma3", "sliding_window") == [True, False]
    assert facts("gemma4_moe", "head_size") == [8, 16]
    assert facts("gemma4_moe", "key_size") == [2 * 8, 1 * 16]
    assert facts("deepseek_v3", "value_head_size") == [8, 8]
    assert facts("deepseek_v3", "intermediate") == [48, 3 * 16]
    assert [experts.count for experts in facts("granitemoehybrid", "experts")] == [3, 3]
    assert facts("gpt_oss", "sinks") == [True, True]
    assert facts("nemotron_h", "has_attention") == [False, False, True, False]
