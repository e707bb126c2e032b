"""When rows behind one long prefix share a pass that is larger than a micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

from ft.engine.core.plan import Route
from ft.engine.data.sizes import is_long_prefix
from ft.engine.plan.estimate import Estimator

_WORTHWHILE = 0.8  # of the work: a larger pass takes more memory, and cannot be a graph
_RECOMPUTING, _TILING, _OFFLOADING = 0.5, 0.1, 0.05  # the work that each adds to a pass


def with_whole_trees(
    estimate: Estimator, route: Route, leaner: Sequence[Route], fits: Callable[[Route], bool]
) -> Route:
    """`route`, or it or one of the `leaner` routes with room for larger trees, if that saves enough work."""
    data, engine = estimate.data, estimate.recipe.engine
    is_asked = engine.offload in ("activations", "all")
    if not route.share_prefixes or engine.cuda_graphs is True or not (is_asked or engine.micro_batch_tokens == "auto"):
        return route
    if not is_long_prefix(data.shared_prefix, route.micro_batch_tokens):
        return route
    sizes = [data.largest_tree * 4 // 3]  # later steps may have larger ones
    while sizes[-1] > route.micro_batch_tokens:
        sizes.append(sizes[-1] * 3 // 4)
    larger = (replace(each, tree_tokens=size) for each in (route, *leaner) for size in sizes[:-1])
    best = min(filter(fits, larger), key=lambda each: _work(estimate, each), default=route)
    return best if _work(estimate, best) < (1 if is_asked else _WORTHWHILE) * _work(estimate, route) else route


def _work(estimate: Estimator, route: Route) -> float:
    """A step's tokens, with the prefix once for each pass of its tree, times what a token costs on this route."""
    data = estimate.data
    own = max(route.micro_batch_tokens, route.tree_tokens, data.longest_row) - data.shared_prefix
    passes = ceil((data.largest_tree - data.shared_prefix) / max(1, own))
    tokens = (data.largest_step or data.largest_tree) + max(0, passes - 1) * data.shared_prefix
    recomputed = route.recompute / max(1, len(estimate.model.layers))
    return tokens * (1 + _RECOMPUTING * recomputed + _TILING * route.tiled + _OFFLOADING * route.offloads_activations)
