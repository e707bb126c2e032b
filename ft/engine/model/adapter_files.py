"""Reads and writes an adapter's two files. On disk it has the names of the checkpoint's own class, which are the
ones that vLLM looks for; in memory it has those of the model that ft loads."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ft.engine.model.targets import matching
from ft.engine.model.towers import OwnClass, renamed
from ft.engine.store.adapter import ADAPTER_WEIGHTS, PREFIX
from ft.recipes.patterns import ALL_LINEAR


def read_adapter(folder: Path, own: OwnClass | None) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The config and the tensors, in the names of the loaded model."""
    config, tensors = LoraConfig.from_pretrained(folder), load_file(folder / ADAPTER_WEIGHTS)
    config.task_type, config.auto_mapping = "CAUSAL_LM", None
    # When PEFT saves embeddings that were trained whole, it writes them under a second name too.
    twins = {key: key.replace(".modules_to_save.", ".") for key in tensors if ".modules_to_save." in key}
    tensors = {key: tensor for key, tensor in tensors.items() if twins.get(key) not in tensors}
    if own and own.is_naming_of(key.removeprefix(PREFIX) for key in tensors):
        return _renamed_config(config, own.whole, own.to_loaded), _renamed_tensors(tensors, own.to_loaded)
    return config, tensors


def rename_for_own_class(folder: Path, own: OwnClass) -> None:
    """Rewrites an adapter that PEFT has just saved from the loaded model."""
    config, file = LoraConfig.from_pretrained(folder), folder / ADAPTER_WEIGHTS
    if own.whole is not own.loaded:
        config, tensors = _renamed_config(config, own.loaded, own.to_whole), load_file(file)
        file.unlink()  # the tensors are mapped from it, so it must not be written over
        save_file(_renamed_tensors(tensors, own.to_whole), file, metadata={"format": "pt"})
    # Only without a task does `AutoPeftModelForCausalLM` load the class that the adapter names.
    config.task_type = None
    whole = {"base_model_class": type(own.whole).__name__, "parent_library": "transformers"}
    config.save_pretrained(folder, auto_mapping_dict=whole)


def with_checkpoint_names(tensors: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
    names = _checkpoint_names(network, tensors)
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def with_loaded_names(tensors: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
    """Undoes `with_checkpoint_names`."""
    renamings = _renamings(network)
    names = {name: key for key, name in _checkpoint_names(network, (_after(renamings, x) for x in tensors)).items()}
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def rename_for_checkpoint(folder: Path, network: Any) -> None:
    """Rewrites an adapter that PEFT has just saved, if PEFT could not load it."""
    file = folder / ADAPTER_WEIGHTS
    tensors = load_file(file)
    if _checkpoint_names(network, tensors):
        file.unlink()  # the tensors are mapped from it, so it must not be written over
        save_file(with_checkpoint_names(tensors, network), file, metadata={"format": "pt"})


def _checkpoint_names(network: Any, keys: Iterable[str]) -> dict[str, str]:
    """PEFT renames an adapter's tensors on loading as if they had the checkpoint's names, and that spoils some, as
    Laguna's `shared_experts`. Gives each of these its name in the checkpoint, which is renamed rightly."""
    renamings = _renamings(network)
    spoiled = [key for key in keys if ".lora_" in key and not key.endswith(_after(renamings, key))]
    backwards = [each.reverse_transform() for each in reversed(renamings)] if spoiled else []
    names = {key: _after(backwards, key) for key in spoiled}
    return {key: name for key, name in names.items() if _after(renamings, name) == key}


def _renamings(network: Any) -> list[WeightRenaming]:
    return [each for each in get_model_conversion_mapping(network) if isinstance(each, WeightRenaming)]


def _after(renamings: list[WeightRenaming], key: str) -> str:
    return rename_source_key(key, renamings, [])[0]


def _renamed_tensors(tensors: dict[str, Tensor], paths: dict[str, str]) -> dict[str, Tensor]:
    return {PREFIX + renamed(key.removeprefix(PREFIX), paths): tensor for key, tensor in tensors.items()}


def _renamed_config(config: LoraConfig, model: Any, paths: dict[str, str]) -> LoraConfig:
    """Replaces each pattern with the full names that it matches in `model`, renamed. So none can reach a tower."""
    text = tuple(f"{path}." for path in paths)
    modules = [name for name, _ in model.named_modules() if f"{name}.".startswith(text)]
    weights = [name for name, _ in model.named_parameters() if name.startswith(text)]
    layers = [name for name in modules if check_target_module_exists(config, name)]
    experts = matching(weights, config.target_parameters or ())

    def full(names: list[str]) -> list[str]:
        return [renamed(name, paths) for name in names]

    def by_name(pattern: dict[str, Any]) -> dict[str, Any]:
        keys = {name: get_pattern_key(pattern, name) for name in (*layers, *experts)}
        return {renamed(name, paths): pattern[key] for name, key in keys.items() if key in pattern}

    if isinstance(tokens := config.trainable_token_indices, dict):
        tokens = {name: ids for key, ids in tokens.items() for name in full(matching(modules, [key]))}
    return replace(
        config,
        target_modules=ALL_LINEAR if config.target_modules == ALL_LINEAR else full(layers),
        target_parameters=full(experts) or None,
        modules_to_save=full(matching(modules, config.modules_to_save or ())) or None,
        trainable_token_indices=tokens,
        rank_pattern=by_name(config.rank_pattern or {}),
        alpha_pattern=by_name(config.alpha_pattern or {}),
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    )
