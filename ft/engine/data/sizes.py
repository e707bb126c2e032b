"""The sizes of micro-batches. `packed` ones are filled up to a few: each is a graph, and the filler is wasted work."""

_SMALLEST = 16
_STEP_UP_TO = {4096: 128, 8192: 256}
_LARGEST_STEP = 512


def is_long_prefix(tokens: int, budget: int) -> bool:
    """Whether computing it again for each micro-batch would be worse than a pass above the budget."""
    return 4 * tokens >= budget


def packed_size(tokens: int, budget: int) -> int:
    """The smallest size that holds `tokens`: 16, 24, 32, 48 and so on to 512, and even steps from there.

    The budget is a size too.
    """
    if tokens <= _LARGEST_STEP:
        power = max(_SMALLEST, 1 << (tokens - 1).bit_length())
        between = power * 3 // 4
        size = between if _SMALLEST < between >= tokens else power
    else:
        step = next((step for most, step in _STEP_UP_TO.items() if tokens <= most), _LARGEST_STEP)
        size = -(-tokens // step) * step
    return min(size, budget) if tokens <= budget else size
