"""Checks the `lora:` block against the model, and puts the adapter on it."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import LoraLayer, ParamWrapper

from ft.engine.core.events import Notice, Report
from ft.engine.model.adapter_files import read_adapter, with_checkpoint_names
from ft.engine.model.base import Base
from ft.engine.model.freezing import layer_paths
from ft.engine.model.heads.lookup import head_on, output_layer
from ft.engine.model.quantize import packed_as_parameters
from ft.engine.model.start_from import fill, with_all_token_rows
from ft.engine.model.targets import Targets, counted, embedding_names, expert_weights, matching
from ft.engine.store.adapter import PREFIX, Outline
from ft.errors import Problem, UserError, brief, suggest
from ft.recipes.patterns import ALL_LINEAR, is_pattern
from ft.recipes.schema import Lora


def targets_of(lora: Lora, base: Base) -> Targets:
    model = base.skeleton
    saved = [*lora.modules_to_save, *base.modality.whole_layers(model)]
    return Targets(
        model,
        lora.targets,
        saved,
        lora.dora,
        base.modality.adapted_layers(model),
        excluded=lora.exclude,
        has_experts=lora.experts,
        within=layer_paths(model, lora.layers, "lora.layers") if lora.layers else ("",),
        own_paths=base.own_paths,
    )


def check_adapter(lora: Lora, base: Base, report: Report) -> None:
    """Refuses what PEFT would refuse after the download, and what it would pass over, such as a misspelt target."""
    if base.spec.layout.outline:
        return
    problems = _whole_experts_problems(lora, base)
    if not lora.start_from:
        targets = targets_of(lora, base)
        problems += _name_problems(lora, targets) + _token_problems(lora, base) + _expert_problems(lora, targets)
        problems += _tower_problems(targets) if base.media else []
    else:
        stored = Outline.of(Path(lora.start_from))
        problems += base.modality.stored_adapter_problems(base.skeleton, stored.shapes, stored.adapted)
    if problems:
        raise UserError.of(problems)
    if lora.start_from:
        adapts_experts = bool(Outline.of(Path(lora.start_from)).config.get("target_parameters"))
    else:
        adapts_experts = bool(targets.experts)
        _report_half_named(targets, report)
        if lora.dora and lora.experts and ALL_LINEAR in targets.asked and expert_weights(base.skeleton):
            report(Notice("The routed experts stay frozen, because PEFT has no `lora.dora` for their fused weights."))
    if lora.dropout and adapts_experts:
        report(Notice("`lora.dropout` applies to all but the routed experts, for whose fused weights PEFT has none."))


def adapter_size(lora: Lora, base: Base) -> int:
    """How many weights the adapter will have."""
    if outline := _given_outline(lora, base):
        return outline.size
    modules, targets = dict(base.skeleton.named_modules()), targets_of(lora, base)
    whole = (weight for name in matching(modules, targets.saved) for weight in modules[name].parameters())
    return targets.size(lora.r) + sum(weight.numel() for weight in whole)


def target_counts(lora: Lora, base: Base) -> dict[str, dict[str, int]]:
    """For each target, how many layers of each kind it adapts. A stored adapter's go under `stored`."""
    if stored := _given_outline(lora, base):
        return {"stored": counted(stored.adapted)}
    targets = targets_of(lora, base)
    adapted = set(targets.names)
    return {target: counted(filter(adapted.__contains__, names)) for target, names in targets.by_target.items()}


def _given_outline(lora: Lora, base: Base) -> Outline | None:
    return Outline.of(Path(lora.start_from)) if lora.start_from else base.spec.layout.outline


def adapts_embeddings(lora: Lora, base: Base) -> bool:
    if lora.targets == ALL_LINEAR:
        return False
    ends = set(embedding_names(base.skeleton))
    return any(ends.intersection(names) for names in targets_of(lora, base).by_target.values())


def brings_embeddings(lora: Lora, base: Base) -> bool:
    """Whether `start_from` holds frozen embeddings of its own, as PEFT saves them after a resize."""
    if not lora.start_from:
        return False
    stored, own = Outline.of(Path(lora.start_from)), base.own_class
    ends = embedding_names(own.whole if own and own.is_naming_of(stored.shapes) else base.skeleton)
    frozen = [name for name in ends if not matching([name], stored.config.get("modules_to_save") or ())]
    weights = [f"{name}{inner}.weight" for name in frozen for inner in ("", ".base_layer", ".token_adapter.base_layer")]
    return bool(matching(stored.shapes, weights))


def add_adapter(model: Any, lora: Lora, base: Base, token_ids: list[int]) -> Any:
    # PEFT announces each default that it corrects. DoRA starts from the norms of the weights.
    with warnings.catch_warnings(action="ignore"), packed_as_parameters(model, with_linears=not lora.dora):
        if lora.start_from:
            adapted = _load_adapter(model, Path(lora.start_from), lora.dropout, base)
        else:
            adapted = _new_adapter(model, lora, base, token_ids)
    adapted.saved_for = base.own_class if base.spec.layout.saves_checkpoint_names else None
    return adapted


def never_learned(model: Any, token: int) -> bool:
    """Whether pre-training never saw this token. The head's rows for such tokens nearly coincide."""
    weight = model.get_output_embeddings().weight.detach()
    if not weight.is_floating_point():
        return False
    sample = torch.cat([torch.tensor([token]), torch.linspace(0, len(weight) - 1, 32).long()]).to(weight.device)
    rows = weight[sample].float()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in weight.split(8192)], dim=1)
    distances[torch.arange(len(sample)), sample] = torch.inf
    nearest = distances.amin(dim=1)
    # Measured on SmolLM2-135M's <|im_end|>: 0.02 of the usual distance in the base, 0.23 once instruction-tuned.
    return bool(nearest[0] < 0.1 * nearest[1:].median())


def lora_arguments(lora: Lora) -> dict[str, Any]:
    """The block as arguments of PEFT's `LoraConfig`. `Targets.peft_arguments` fits its targets to a model."""
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora.targets,
        "use_dora": lora.dora,
        "use_rslora": lora.rslora,
        "modules_to_save": lora.modules_to_save or None,
    }


def _name_problems(lora: Lora, targets: Targets) -> list[Problem]:
    modules = targets.model.named_modules()
    weighted = [name for name, module in modules if name and next(module.parameters(), None) is not None]
    unmatched = [("targets", name, list(targets.adaptable)) for name in targets.asked if not targets.matched(name)]
    unmatched += [("exclude", name, list(targets.adaptable)) for name in lora.exclude if not targets.inside(name)]
    unmatched += [
        ("modules_to_save", name, weighted) for name in lora.modules_to_save if not matching(weighted, [name])
    ]
    problems = []
    for key, name, names in unmatched:
        endings = dict.fromkeys(each.rpartition(".")[2] for each in names if not each[-1].isdecimal())
        problems.append(Problem(f"lora.{key}", f"`{name}` matches no layer of this model", suggest(name, endings)))
    if not (problems or any(targets.by_target.values())):
        cause = "`lora.exclude`, `lora.experts` or `lora.layers` leaves out all that these match"
        problems.append(Problem("lora.targets", cause, "change one of the keys"))
    for name, found in targets.by_target.items():
        if set(found) & set(targets.read_by_mamba):
            cause = f"Mamba's kernels read the weight of `{name}` directly, so an adapter on it would be passed over"
            problems.append(Problem("lora.targets", cause, "remove it"))
        elif set(found) & set(targets.irregular):
            cause = f"`{name}` is no plain linear layer in this model, so an adapter on it could not be merged"
            problems.append(Problem("lora.targets", cause, "remove it"))
    return problems


def _tower_problems(targets: Targets) -> list[Problem]:
    reached = [(pattern, targets.in_towers(pattern)) for pattern in filter(is_pattern, targets.asked)]
    fix = "keep it to the text model; `train.vision: all` adapts the tower"
    return [Problem("lora.targets", f"`{pattern}` also matches {names[0]}", fix) for pattern, names in reached if names]


def _token_problems(lora: Lora, base: Base) -> list[Problem]:
    tokens = [] if lora.train_tokens == "auto" else lora.train_tokens
    vocabulary, fix = base.tokenizer.get_vocab() if tokens else {}, "list it under `model.add_tokens`"
    problems = [Problem("lora.train_tokens", f"`{x}` is not a token", fix) for x in tokens if x not in vocabulary]
    if adapts_embeddings(lora, base) and (base.added_token_ids or tokens):
        cause = "an adapter on the embeddings or the head cannot be combined with trained tokens"
        problems.append(Problem("lora.targets", cause, "list those layers under `lora.modules_to_save` instead"))
    return problems


def _expert_problems(lora: Lora, targets: Targets) -> list[Problem]:
    if not (lora.dora and targets.experts):
        return []
    cause = "`lora.targets` reaches this model's fused expert weights, on which PEFT has no DoRA"
    return [Problem("lora.dora", cause, "remove it, or use `lora.targets: all-linear`, which then leaves them frozen")]


def _whole_experts_problems(lora: Lora, base: Base) -> list[Problem]:
    quantized = list(expert_weights(base.skeleton)) if base.quantizes_experts else []
    holding = [name for name in lora.modules_to_save if any(f".{name}." in f".{weight}" for weight in quantized)]
    cause, fix = "`{}` holds quantized experts, which cannot be trained whole", "remove it, or `model.quantize`"
    return [Problem("lora.modules_to_save", cause.format(name), fix) for name in holding]


def _report_half_named(targets: Targets, report: Report) -> None:
    """Says so if a target names the gate or the up projection alone, where the two are one weight."""
    fused = set(matching(targets.experts, ["gate_up_proj"]))
    naming = [target for target, names in targets.by_target.items() if fused & set(names)]
    if len(naming) == 1 and not (naming[0].endswith((ALL_LINEAR, "gate_up_proj")) or is_pattern(naming[0])):
        report(Notice(f"The experts' gate and up projections are one weight, so `{naming[0]}` adapts both."))


def _new_adapter(model: Any, lora: Lora, base: Base, token_ids: list[int]) -> Any:
    stored = base.spec.layout.outline
    targets = replace(targets_of(lora, base), model=model)
    wanted = [] if stored else targets.layers
    try:
        config = LoraConfig.from_peft_type(**stored.config) if stored else _config(targets, lora, token_ids)
        adapted = _inject(model, config, base.settings.revision)
    except (ValueError, TypeError) as error:
        fix = "change `lora.targets` or `lora.modules_to_save`"
        raise UserError("lora", f"PEFT cannot add this adapter ({brief(error)})", fix) from None
    # Before 0.22, PEFT takes the layers of a dense or shared MLP for routed experts on some families.
    if missed := [name for name in wanted if not hasattr(model.get_submodule(name), "lora_A")]:
        cause = f"this version of PEFT leaves out {len(missed)} of the layers, such as {missed[0]}"
        raise UserError("lora.targets", cause, "run: pip install --upgrade peft")
    return adapted


def _config(targets: Targets, lora: Lora, token_ids: list[int]) -> LoraConfig:
    model = targets.model
    embeddings, saved = embedding_names(model), list(targets.saved)
    tokens: dict[str, list[int]] = {}
    if token_ids and (whole := matching(embeddings, saved)):
        saved += [name for name in embeddings if name not in whole]
    elif token_ids:
        is_tied = model.get_input_embeddings().weight is output_layer(model).weight
        tokens = dict.fromkeys(embeddings[:1] if is_tied else embeddings, token_ids)
    own = {"modules_to_save": saved or None, "trainable_token_indices": tokens or None}
    return LoraConfig(**lora_arguments(lora) | targets.peft_arguments() | own)


def _load_adapter(model: Any, folder: Path, dropout: float, base: Base) -> Any:
    adapted, problem = try_loading(model, folder, dropout, base)
    if not problem:
        return adapted
    fix = "set `model` to the model that the adapter was trained on"
    raise UserError("lora.start_from", f"the adapter in {folder} does not load onto this model ({problem})", fix)


def try_loading(model: Any, folder: Path, dropout: float, base: Base) -> tuple[Any, str | None]:
    """The model with the stored adapter on it, and what is wrong if that did not load whole."""
    try:
        config, tensors = read_adapter(folder, base.own_class)
        config.lora_dropout = dropout
        tensors = _fitted_to_head(config, with_all_token_rows(tensors, model), model)
        tensors = with_checkpoint_names(tensors, model)
        adapted = _inject(model, config, base.settings.revision)
        for weight in adapted.parameters():
            if weight.requires_grad:  # else a layer that was trained whole is rounded to the base's type
                weight.data = weight.data.float()
        return adapted, fill(adapted, tensors)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # from PEFT, safetensors or load_state_dict
        return None, brief(error)


def _fitted_to_head(config: LoraConfig, tensors: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Lets a language model's adapter start a model with another head. Changes `config` to match."""
    head = head_on(model)
    for layer in {name.rpartition(".")[0] for name in head.unused_weights}:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(f"{PREFIX}{layer}.")}
        if isinstance(config.trainable_token_indices, dict):
            config.trainable_token_indices.pop(layer, None)
    return {PREFIX + name: model.get_parameter(name).detach() for name in head.new_weights} | tensors


def _inject(model: Any, config: LoraConfig, revision: str | None) -> Any:
    config.inference_mode, config.revision = False, revision
    config.megatron_config = None  # or PEFT would import whichever module a stored config names
    config.task_type = head_on(model).peft_task
    targets, is_spelled_out = config.target_modules, bool(config.target_parameters)
    # PEFT refuses any dropout beside fused experts, so the other layers get theirs afterwards.
    dropout, config.lora_dropout = config.lora_dropout, 0.0 if is_spelled_out else config.lora_dropout
    adapted = get_peft_model(model, config)
    for layer in adapted.modules() if is_spelled_out and dropout else ():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout[adapted.active_adapter] = torch.nn.Dropout(dropout)
    # PEFT shortens a long list to endings such as `gate_proj`, which it would take for experts when it loads them.
    if is_spelled_out or (expert_weights(model) and not config.target_parameters):
        config.target_modules = targets
    return adapted
