"""The other tools' settings for offloading and for several devices: FSDP, DeepSpeed, and the sizes of their meshes."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from ft.recipes.foreign_keys import AXOLOTL, KEYS
from ft.tools.convert.conversion import Conversion

_SIZE_KEYS = {
    "ddp": ("dp_replicate_size", "parallelism_config.dp_replicate_size"),
    "fsdp": ("dp_shard_size", "parallelism_config.dp_shard_size"),
    "tensor": ("tensor_parallel_size", "parallelism_config.tp_size"),
    "context": (
        "context_parallel_size",
        "sequence_parallel_degree",
        "context_parallel.size",
        "parallelism_config.cp_size",
        "parallelism_config.sp_size",
    ),
    "expert": ("expert_parallel_size",),
}
_DEEPSPEED_SIZES = {"tensor": "tensor_parallel.autotp_size", "context": "sequence_parallel_size"}
_CHECKPOINTING_OPTIONS = ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs")
_LEVELS = {(True, False): "activations", (False, True): "weights", (True, True): "all"}
_SAME_ROWS = "GPUs that split a row or a layer count as one for `train.batch_size`"


@dataclass(frozen=True)
class _Settings:
    """Those of FSDP or DeepSpeed. They come from a block or a JSON file."""

    values: dict[str, Any]

    def get(self, path: str) -> Any:
        value: Any = self.values
        for part in path.split("."):
            value = value.get(part, value.get(f"fsdp_{part}")) if isinstance(value, dict) else None
        return value


def put_devices(conversion: Conversion) -> None:
    """Call it last: what ft can follow depends on the adapter and the optimizer."""
    fsdp, deepspeed = (_read_settings(conversion, key) for key in ("fsdp_config", "deepspeed"))
    _put_offload(conversion, fsdp, deepspeed)
    _put_parallel(conversion, fsdp, deepspeed)
    blocks = (deepspeed.get(f"{block}.params") for block in ("optimizer", "scheduler"))
    if any(value != "auto" for block in blocks if isinstance(block, dict) for value in block.values()):
        conversion.lacks("deepspeed", "it sets an optimizer or a schedule of its own, and the recipe has the Trainer's")
    elif not any("deepspeed" in names for names in conversion.sources.values()):
        why = "it holds the model whole, as ft does if that fits" if deepspeed.values else "its file is not here"
        conversion.skip("deepspeed", why)


def _read_settings(conversion: Conversion, key: str) -> _Settings:
    given = conversion.draft.get(key)
    if isinstance(given, str) and given and (file := conversion.find(given)):
        try:
            given = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise conversion.error(
                key, f"{file} cannot be read as JSON ({error})", "mend it, or remove the key"
            ) from None
    return _Settings(given if isinstance(given, dict) else {})


def _put_offload(conversion: Conversion, fsdp: _Settings, deepspeed: _Settings) -> None:
    given, has_adapter = conversion.draft.get, conversion.value("lora") is not False

    def zero_moves(part: str) -> bool:
        return deepspeed.get(f"zero_optimization.offload_{part}.device") in ("cpu", "nvme")

    activations = {
        "activation_offloading": given("activation_offloading"),
        "use_unsloth_gc": given("use_unsloth_gc"),
        "gradient_checkpointing": given("gradient_checkpointing") in ("offload", "offload_disk", "unsloth"),
        **{key: given(key, "offload") for key in _CHECKPOINTING_OPTIONS},
        "deepspeed": deepspeed.get("activation_checkpointing.cpu_checkpointing"),
    }
    weights = {
        "layer_offloading": given("layer_offloading"),
        "fsdp": "offload" in str(given("fsdp")),
        "fsdp_config": fsdp.get("offload_params") or fsdp.get("cpu_offload"),
        "deepspeed": zero_moves("param") or (zero_moves("optimizer") and not has_adapter),
    }
    known = KEYS["engine.offload"].of(conversion.tool)
    for_activations, for_weights = ([key for key in known if each.get(key)] for each in (activations, weights))
    is_adamw = conversion.value("train.optimizer") in (None, "adamw")
    if conversion.value("lora.dora") or not (has_adapter or is_adamw):
        for key in for_weights:
            conversion.lacks(key, "ft offloads no weights with this adapter or optimizer", changes_learning=False)
        for_weights = []
    for key in (*for_activations, *for_weights):
        conversion.get(key)
    conversion.put("engine.offload", _LEVELS.get((bool(for_activations), bool(for_weights))))


def _put_parallel(conversion: Conversion, fsdp: _Settings, deepspeed: _Settings) -> None:
    sizes = {axis: size for axis in _SIZE_KEYS if (size := _size(conversion, axis, deepspeed)) > 1}
    is_sharded = _shards_weights(conversion, fsdp, deepspeed)
    if "expert" in sizes and (sizes.keys() & {"ddp", "fsdp"}):  # theirs adds processes, which share the shards
        sizes["fsdp"] = sizes.get("fsdp", 1) * sizes["expert"]
    if is_sharded and "fsdp" not in sizes:
        sizes.pop("ddp", None)  # the file does not say how many GPUs the shards take
    if not (sizes or is_sharded):
        return
    if problem := _unfollowed(conversion, sizes, is_sharded=is_sharded):
        conversion.put("engine.parallel", "auto", problem)
    else:
        conversion.put("engine.parallel", sizes or "fsdp", _SAME_ROWS if sizes.keys() & {"tensor", "context"} else "")


def _shards_weights(conversion: Conversion, fsdp: _Settings, deepspeed: _Settings) -> bool:
    """Axolotl turns FSDP on with its settings alone. The lower stages of ZeRO hold the model whole."""
    given, keys = conversion.draft.get, []
    is_on = given("fsdp") or (conversion.tool == AXOLOTL and given("fsdp_config"))
    if is_on and "no_shard" not in f"{given('fsdp')} {fsdp.get('sharding_strategy')}".lower():
        keys += ["fsdp", "fsdp_config"]
    if deepspeed.get("zero_optimization.stage") == 3:
        keys.append("deepspeed")
    for key in keys:
        conversion.get(key)
    return bool(keys)


def _size(conversion: Conversion, axis: str, deepspeed: _Settings) -> int:
    known = KEYS["engine.parallel"].of(conversion.tool)
    size = max([1, *(conversion.get(key, PositiveInt, 1) for key in _SIZE_KEYS[axis] if key.split(".")[0] in known)])
    in_deepspeed = deepspeed.get(_DEEPSPEED_SIZES.get(axis, ""))
    if size == 1 and isinstance(in_deepspeed, int) and in_deepspeed > 1:
        conversion.get("deepspeed")
        return in_deepspeed
    return size


def _unfollowed(conversion: Conversion, sizes: dict[str, int], *, is_sharded: bool) -> str | None:
    """Why `ft run` would refuse these sizes, as far as the file tells."""
    splits_layers = sizes.keys() & {"tensor", "expert"}
    if splits_layers and conversion.value("model.quantize"):
        return "ft splits quantized weights only with `fsdp`"
    if "tensor" in sizes and conversion.value("lora.dora"):
        return "`tensor` cannot split DoRA's norms"
    has_whole_state = conversion.value("train.optimizer") in ("adamw_8bit", "adafactor")
    if has_whole_state and conversion.value("lora") is False and (is_sharded or splits_layers or "fsdp" in sizes):
        return "to shard trained weights, ft needs `train.optimizer: adamw`"
    return None
