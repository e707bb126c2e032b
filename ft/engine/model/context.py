"""How many tokens a model can take."""

from typing import Any

_UNKNOWN = 1 << 20
_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def context_length(text_config: Any) -> int:
    """The stated length, or what scaled rotary positions reach. People add the scaling and leave the length."""
    stated = (getattr(text_config, name, None) for name in _NAMES)
    length = next((each for each in stated if isinstance(each, int) and each > 1), None)
    if length is None:
        return _UNKNOWN
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    # Gemma 3 states the scaled length, and scales only some layers.
    scalings = [each for each in by_layer_type if "original_max_position_embeddings" in each] or [rope]
    return max(length, *(_reach(each, length) for each in scalings))


def _reach(rope: dict[str, Any], length: int) -> int:
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return length
    return int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length))
