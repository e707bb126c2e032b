"""PoLoRA against its definition, which is written here one matrix at a time, in float64 and with decompositions."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from ft.engine.train import polora
from ft.engine.train.polora import PoLoRA
from ft.engine.train.spectral import inverse_roots, largest_eigenvalues
from tests.engine.sweep.test_sweep import Sweep
from tests.engine.sweep.test_sweep import write_recipe as write_sweep
from tests.engine.test_resume import TRAIN, on_a_cpu, stop
from tests.gpu.stand_in import CardRun
from tests.processes import run_ranks, write_recipe
from tests.support import CHATS, Run, chat_tokens, plain_loss, plain_model, recipe_for, save_adapter, save_own_adapter

POLORA = {"optimizer": "polora", "learning_rate": 1e-3, "weight_decay": 5.0}


def inverse_root(matrix, damping):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * (values + damping * values.max().clamp(min=1e-12)).rsqrt() @ vectors.T


def spectral_norm(matrix):
    return torch.linalg.matrix_norm(matrix, 2)


class PlainPair:
    """`a` is (rank, inputs) and `b` is (rank, outputs)."""

    def __init__(self, a, b):
        self.momenta = [torch.zeros_like(x, dtype=torch.float64) for x in (a, b)]
        self.curvatures = [torch.zeros(x.shape[1], dtype=torch.float64) for x in (a, b)]

    def step(self, weights, gradients, length, decay):
        before = [x.double() for x in weights]
        diagonals = [(x / x.max() if x.any() else x + 1) + 1e-4 for x in self.curvatures]
        for own, other in ((0, 1), (1, 0)):
            if not (gradient := gradients[own].double()).any():
                continue
            left = inverse_root(before[other] * diagonals[other] @ before[other].T, 1e-4)
            right = diagonals[own].rsqrt()
            self.momenta[own] = 0.7 * self.momenta[own] + 0.3 * gradient
            self.curvatures[own] = 0.99 * self.curvatures[own] + 0.01 * (left @ gradient).square().mean(0)
            u, s, v = torch.linalg.svd(left @ (0.7 * self.momenta[own] + 0.3 * gradient) * right, full_matrices=False)
            direction = left @ (u * s / (s.square() + 1e-5 * s[0] ** 2).sqrt()) @ v * right
            change = length / sum(map(spectral_norm, before)) * direction / spectral_norm(direction)
            weights[own].copy_((1 - decay) * before[own] - change)


def by_expert(a, b, experts):
    """PEFT's layout: A has each expert's rows together, and B the experts' columns in turn."""
    return [(own, b[:, expert::experts].T) for expert, own in enumerate(a.chunk(experts))]


def train_plainly(model, rate, weight_decay):
    layers = [layer for layer in model.modules() if "default" in getattr(layer, "lora_A", ())]
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    others = [weight for name, weight in weights.items() if "lora_" not in name]
    adamw = torch.optim.AdamW([{"params": others}], rate, weight_decay=weight_decay)
    pairs, history = {}, []
    for start in range(0, len(CHATS), 4):
        loss = plain_loss(model, list(map(chat_tokens, CHATS[start : start + 4])))
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item()))
        for layer in layers:
            a, b, experts = layer.lora_A.default.weight, layer.lora_B.default.weight, getattr(layer, "num_experts", 1)
            both = zip(by_expert(a.data, b.data, experts), by_expert(a.grad, b.grad, experts), strict=True)
            for expert, (matrices, gradients) in enumerate(both):
                pair = pairs.setdefault((layer, expert), PlainPair(*matrices))
                pair.step(matrices, gradients, 150 * rate / layer.scaling["default"], rate * weight_decay)
        adamw.step()
        model.zero_grad()
    return history


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_run_follows_the_definition(tiny, family, monkeypatch):
    base = tiny(family)
    if family == "llama":  # a new adapter with several ranks and scales, beside weights that take AdamW
        settings = {"rank_pattern": {"q_proj": 2}, "trainable_token_indices": [5, 70], "modules_to_save": ["lm_head"]}
        adapter = save_adapter(base, **settings)
    else:
        adapter = save_own_adapter(base)
        monkeypatch.setattr(polora, "POLORA_GROUP_VALUES", 2000)
    run = Run(base, lora={"start_from": adapter}, train=POLORA)
    model = plain_model(base, adapter)
    run.assert_equals(train_plainly(model, 1e-3, 5.0))
    model.save_pretrained("plain", save_embedding_layers=False)
    start, ours, expected = (load_file(f"{x}/adapter_model.safetensors") for x in (adapter, run.model, "plain"))
    for name, weight in expected.items():
        assert (ours[name] - weight).norm() <= 0.03 * (weight - start[name]).norm(), name


@pytest.mark.parametrize("rank", [1, 16, 256])
def test_roots_and_eigenvalues_of_hard_matrices(rank):
    torch.manual_seed(0)
    spectra = torch.stack([torch.ones(rank), torch.logspace(0, -9, rank), torch.linspace(1, 0.8, rank)])
    vectors = torch.linalg.qr(torch.randn(3, rank, rank)).Q
    matrices = vectors * spectra[:, None] @ vectors.mT
    for scale in (1e-20, 1e20):
        assert largest_eigenvalues(scale * matrices).flatten() / scale == pytest.approx([1] * 3, rel=0.02)
    roots = inverse_roots(matrices / largest_eigenvalues(matrices), 1e-4)
    for root, matrix in zip(roots, matrices.double(), strict=True):
        assert spectral_norm(root - inverse_root(matrix, 1e-4)) <= 0.02 * spectral_norm(root)


def adapted_layers(count):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(12, 12) for _ in range(count)))
    model = get_peft_model(layers, LoraConfig(r=4, lora_alpha=12, target_modules=r"\d+"))
    model(torch.randn(8, 12)).square().sum().backward()
    return model, PoLoRA(model, torch.device("cpu"))


def test_the_rate_bounds_a_layers_change_and_one_that_is_not_finite_changes_nothing():
    model, optimizer = adapted_layers(2)
    optimizer.step(0.1, 0, torch.tensor(True))
    for layer in model.base_model.model:
        assert 0.04 < spectral_norm(layer.get_delta_weight("default")) <= 0.101

    def everything():
        return [*model.parameters(), *(x for state in optimizer.state.values() for x in state.values())]

    before = [x.detach().clone() for x in everything()]
    model.base_model.model[0].lora_B.default.weight.grad[0, 0] = math.nan
    optimizer.step(0.1, 0.1, torch.tensor(False))
    assert all(map(torch.equal, before, everything()))


def test_more_layers_take_no_more_launches():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += not operation.is_view
            return operation(*args, **kwargs or {})

    counts = []
    for layers in (2, 12):
        optimizer = adapted_layers(layers)[1]
        with Counting() as counting:
            optimizer.step(0.1, 0, None)
        counts.append(counting.count)
    assert counts[0] == counts[1] < 300


@on_a_cpu
def test_a_stop_changes_no_bit(tiny):
    blocks = {"train": TRAIN | POLORA, "lora": {"train_tokens": ["a"]}}
    unbroken = Run(tiny("qwen3_moe"), **blocks, output="unbroken")
    stop(tiny("qwen3_moe"), 3, **blocks)
    assert Run(tiny("qwen3_moe"), overwrite=False, **blocks).outcome == unbroken.outcome


def test_a_run_goes_from_one_kind_of_processes_to_another(tiny):
    blocks = {"engine": {"device": "cpu"}, "lora": {"r": 4}}
    unbroken = Run(tiny("sixes"), **blocks, train=POLORA | {"max_steps": 4}, output="unbroken")
    write_recipe(recipe_for(tiny("sixes"), **blocks, train=POLORA))
    for steps, parallel in enumerate(["fsdp", "tensor", "ddp"], start=1):
        run_ranks(2, "run", "recipe.yaml", f"train.max_steps={steps}", f"engine.parallel={parallel}")
    Run(tiny("sixes"), overwrite=False, **blocks, train=POLORA | {"max_steps": 4}).assert_equals(unbroken.history)


def test_it_shares_a_sweeps_passes_with_adamw(tiny):
    write_sweep(tiny())
    sweep = Sweep("train.optimizer=[adamw,polora]", keep_all=True)
    assert sweep.runs[1].plan["sweep"] == 2
    assert sweep.runs[0].history[1] != pytest.approx(sweep.runs[1].history[1], rel=1e-3)
    sweep.assert_equals_alone(1)


def test_on_a_card_its_steps_overlap_and_equal_the_cpus(tiny):
    blocks = {"model": {"dtype": "float32"}, "train": POLORA}
    run = CardRun(tiny("qwen3_moe"), **blocks)
    run.assert_fast()
    run.assert_equals(Run(tiny("qwen3_moe"), **blocks).history)


@pytest.mark.parametrize("rank", [1, 2, 5])
def test_gradients_of_a_low_rank_give_steps_of_the_usual_length(rank):
    torch.manual_seed(rank)
    layers = torch.nn.ModuleList(torch.nn.Linear(48, 48) for _ in range(100))
    module = get_peft_model(layers, LoraConfig(r=16, lora_alpha=16, target_modules=r"\d+"))
    pairs = [(layer.lora_A.default.weight, layer.lora_B.default.weight) for layer in layers]
    optimizer = PoLoRA(module, torch.device("cpu"))
    for step in range(3):
        before = [(a.detach().clone(), b.detach().clone()) for a, b in pairs]
        for a, b in pairs:
            gradient = torch.randn(48, rank) @ torch.randn(rank, 48)
            a.grad, b.grad = b.detach().T @ gradient, gradient @ a.detach().T
        optimizer.step(0.1, 0, None)
        for now, old in zip(pairs, before, strict=True):
            length = 0.1 / sum(torch.linalg.matrix_norm(each, 2) for each in old)
            moved = [torch.linalg.matrix_norm(x.detach() - y, 2) / length for x, y in zip(now, old, strict=True)]
            assert moved == pytest.approx([min(step, 1), 1], abs=0.05)
