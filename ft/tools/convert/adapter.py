"""The keys that all three tools hand to PEFT."""

from ft.recipes.foreign_keys import KEYS
from ft.recipes.patterns import ALL_LINEAR, is_pattern
from ft.tools.convert.conversion import Conversion

_PARAMETERS = "lora_target_parameters"
# PEFT takes these for the routed experts too, where a checkpoint has its experts under such names.
_NAMES_OF_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def put_adapter(conversion: Conversion, rank: int, alpha: float, dropout: float) -> None:
    """The numbers are the tool's defaults."""
    conversion.copy("lora.r", int, rank)
    conversion.put("lora.r", conversion.value("lora.r"), also=tuple(KEYS["lora"].of(conversion.tool)))
    conversion.copy("lora.alpha", int | float, alpha)
    conversion.copy("lora.dropout", int | float, dropout)
    for key in ("lora.dora", "lora.rslora"):
        conversion.put(key, conversion.first(key, bool) or None)
    saved = conversion.names(KEYS["lora.modules_to_save"].of(conversion.tool)[0])
    conversion.put("lora.modules_to_save", saved or None)
    conversion.put("lora.train_tokens", [], "`auto` would also train an end-of-turn token that the base never learned")


def put_start(conversion: Conversion, folder: str) -> None:
    """The other tools load such an adapter with its own settings too, whatever their file says."""
    for key in [key for key in conversion.sheet.entries if key.startswith("lora.") and key != "lora.dropout"]:
        conversion.sheet.put(key, None, f"`{key.removeprefix('lora.')}` is the adapter's own")
    conversion.put("lora.start_from", conversion.path(folder))


def put_targets(conversion: Conversion, modules: list[str] | str, *, adds_linear: bool = False) -> None:
    """`modules` is PEFT's `target_modules`. `adds_linear` adds each `nn.Linear` but the head, so no fused expert."""
    names = [modules] if isinstance(modules, str) else modules
    plain = [name for name in names if not is_pattern(name)]
    if plain or adds_linear:  # in a list, PEFT takes no pattern
        names = plain
    experts = _expert_targets(conversion)
    if adds_linear:
        has_experts = bool(experts or _NAMES_OF_EXPERTS.intersection(names))
        if not has_experts:
            conversion.put("lora.experts", False, f"{conversion.tool}'s linear layers have no fused experts among them")
        if experts and not _are_all_experts(experts):
            conversion.lacks(_PARAMETERS, "`all-linear` has all experts; list the layers, or set `lora.exclude`")
        names = [ALL_LINEAR, *(name for name in names if name.endswith(("embed_tokens", "lm_head", "wte")))]
    else:
        names = names + experts
    if names:
        conversion.put("lora.targets", ALL_LINEAR if names == [ALL_LINEAR] else names)
    else:
        conversion.put("lora.targets", ["q_proj", "v_proj"], "PEFT's default for Llama and its kin")
    conversion.put("lora.exclude", conversion.first("lora.exclude", list[str] | str) or None)
    layers = conversion.first("lora.layers", list[int] | int, [])
    conversion.put("lora.layers", [layers] if isinstance(layers, int) else layers or None)


def turn_off_dropout(conversion: Conversion, *also: str) -> None:
    if conversion.value("lora.dropout"):
        conversion.put("lora.dropout", 0, f"{conversion.tool} turns dropout off for this method", also=also)


def _expert_targets(conversion: Conversion) -> list[str]:
    """A bare name would also match the layers of a dense MLP."""
    names = conversion.names(_PARAMETERS) if _PARAMETERS in KEYS["lora.targets"].of(conversion.tool) else []
    if not all(name.endswith("_proj") for name in names):
        conversion.lacks(_PARAMETERS, "of single weights, ft adapts only the experts'")
    return [name if "." in name else f"experts.{name}" for name in names if name.endswith("_proj")]


def _are_all_experts(names: list[str]) -> bool:
    has_layer_index = any(part.isdecimal() for name in names for part in name.split("."))
    return not has_layer_index and all(any(name.endswith(end) for name in names) for end in ("up_proj", "down_proj"))
