"""Picks the fastest sizes that fit: the micro-batch, the chunks, the layers to recompute, and what is offloaded."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ft.engine.core.plan import Choice, Memory, Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.leaner import leaner_recipes
from ft.engine.plan.offload import at_level, describe_offload, level_of, offload_problem, usable_levels
from ft.engine.plan.reasons import ASKED
from ft.engine.plan.trees import with_whole_trees
from ft.errors import UserError
from ft.recipes.schema import generation_settings, method_of
from ft.recipes.units import gigabytes, size_in_bytes

# Above the first size, matrix products get no faster. Below the second, they lose more than recomputing costs.
_MICRO_BATCHES = {"cpu": (1024, 256), "mps": (2048, 512), "cuda": (16384, 1024)}
_EXPERTS_MICRO_BATCH = 4096  # at least: an expert gets only a few of the tokens
_NARROW_WIDTH = 768
_NARROW_MICRO_BATCH = 2048  # at least: a narrow model's pass is so short that the Python around it counts
_HEAD_CHUNK_LOGITS = {"cpu": 1 << 24, "mps": 1 << 25, "cuda": 1 << 29}
_TIGHT_MLP_TOKENS = {"cpu": 1024, "mps": 1024, "cuda": 4096}
_SMALLEST_CHUNK = 128
_SAFE_SHARE = 0.93  # of the limit: the estimate may be a little low
_CACHE_SHARE = 0.5  # of the room that the weights leave
_MOST_SLOTS = 256
_OPTIONAL_SHARE = 0.75  # of the host or disk, which is the most that is taken for speed alone
_ATTENTION_SHARE = 0.25  # of the work in a layer's products
_STREAMED_MICRO_BATCH = {"cpu": 512, "cuda": 8192}  # below it, a layer's transfer no longer hides behind its products
Allowed = Callable[[Route], bool]


class DoesNotFit(UserError):
    needs: Memory  # with the smallest sizes
    ways: list[str]  # each is enough
    offload_room: float | None  # so is this much on the host or disk, for each process


class MemoryPlanner:
    def __init__(self, estimate: Estimator) -> None:
        self.estimate, self.engine, self.device = estimate, estimate.recipe.engine, estimate.hardware.device
        self._layers = len(estimate.model.layers)
        fastest, self._slow = _MICRO_BATCHES[self.device]
        is_narrow = estimate.model.hidden <= _NARROW_WIDTH
        self._fastest = max(fastest, _EXPERTS_MICRO_BATCH * estimate.model.has_experts, _NARROW_MICRO_BATCH * is_narrow)
        hardware, asked = estimate.hardware, size_in_bytes(self.engine.memory_limit)
        on_this_machine = min(estimate.mesh.processes, hardware.local_processes or estimate.mesh.processes)
        sharers = 1 if self.device == "cuda" else on_this_machine
        free = hardware.free_memory // sharers + (hardware.resident if self.device == "cpu" else 0)
        trl = estimate.recipe.trl
        has_vllm = trl.use_vllm and trl.vllm_mode == "colocate" and not trl.vllm_enable_sleep_mode
        free -= int(trl.vllm_gpu_memory_utilization * hardware.total_memory) * (has_vllm and self.device == "cuda")
        self._free = free
        self.offload_limit = (hardware.free_disk if self.device == "cpu" else hardware.host_memory) // on_this_machine
        self.limit = min(asked, hardware.total_memory) if asked else free
        self._limit_reason = ASKED if asked == self.limit else "what the device has free"
        self._limit_reason += ", less vLLM's share" * (has_vllm and not asked)
        if asked and asked != self.limit:
            self._limit_reason = "all that the device has, which is less than the recipe's limit"

    def _sampler_slots(self, route: Route) -> int:
        if not (settings := generation_settings(recipe := self.estimate.recipe)):
            return 0
        wanted = _MOST_SLOTS if recipe.train.batch_tokens else recipe.train.batch_size * settings.generations
        bare = Route("padding_free", share_prefixes=True, micro_batch_tokens=1)
        least = self.estimate(at_level(bare, level_of(route), has_adapter=bool(recipe.lora)))
        room = _SAFE_SHARE * self.limit - (least.peak - least.activations)
        if self.estimate.mesh.data > 1 and not recipe.train.batch_tokens:
            wanted = -(-recipe.train.batch_size // self.estimate.mesh.data) * settings.generations
        return max(1, min(wanted, _MOST_SLOTS, int(_CACHE_SHARE * room / max(1, self.estimate.slot_bytes))))

    def layers_asked_for(self) -> int | None:
        asked = self.engine.recompute
        return {"auto": None, "none": 0, "all": self._layers}[asked] if isinstance(asked, str) else asked

    def needs(self, route: Route) -> Memory:
        """The memory that the route needs for the longest row in the data."""
        return self.estimate(route)

    def expected(self, route: Route) -> Memory:
        """The peak to expect, which is less than `needs` if the run ends before the longest row."""
        data = self.estimate.data
        if data.is_whole_run and data.largest_step:
            data = replace(data, longest_row=min(data.longest_row, data.largest_step))
        return replace(self.estimate, data=data)(route)

    def least(self, route: Route, can_recompute: bool = True, allowed: Allowed = bool) -> Memory:
        """The memory needed with the smallest sizes that the recipe allows, and the host or disk has room for."""
        needs = [self.needs(each) for each in self._fastest_first(route, can_recompute) if allowed(each)]
        return min(needs, key=lambda each: (not self._has_room_to_offload(each), each.peak))

    def fits(self, route: Route) -> bool:
        needs = self.needs(route)
        return needs.peak <= _SAFE_SHARE * self.limit and self._has_room_to_offload(needs)

    def fastest_that_fits(self, route: Route, *, can_recompute: bool = True, allowed: Allowed = bool) -> Route | None:
        return next(filter(self.fits, filter(allowed, self._fastest_first(route, can_recompute))), None)

    def sized(self, route: Route, *, can_recompute: bool = True, allowed: Allowed = bool) -> Route:
        """`route` with its sizes filled in, among the `allowed` ones. What cannot fit is refused."""
        if not (fitting := self.fastest_that_fits(route, can_recompute=can_recompute, allowed=allowed)):
            raise self._refusal(route, self.least(route, can_recompute, allowed))
        fitting = self._with_whole_trees(route, fitting, can_recompute, allowed)
        keeping = replace(fitting, keeps_attention=True)
        return keeping if self._pays_to_keep_attention(keeping) and allowed(keeping) else fitting

    def _pays_to_keep_attention(self, route: Route) -> bool:
        """On long rows, computing it again is a fair share of a step. Only ft's own kernels can skip that."""
        model = self.estimate.model
        attention = self.estimate.data.longest_row * model.widest_layer.query_size
        is_long = attention >= _ATTENTION_SHARE * model.layer_parameters * model.active_share
        if not (route.tiled and route.offloads_activations and route.attention in ("triton", "c") and is_long):
            return False
        return self.fits(route) and self.needs(route).offloaded <= _OPTIONAL_SHARE * self.offload_limit

    def _with_whole_trees(self, route: Route, fitting: Route, can_recompute: bool, allowed: Allowed) -> Route:
        if not self.estimate.data.shared_prefix:
            return fitting
        leaner = {
            replace(each, micro_batch_tokens=fitting.micro_batch_tokens): None
            for each in filter(allowed, self._fastest_first(route, can_recompute))
            if each.recompute == self._layers
            and each.mlp_tokens == _TIGHT_MLP_TOKENS[self.device]
            and (each.streams_weights, each.offloads_optimizer) == (fitting.streams_weights, fitting.offloads_optimizer)
        }
        return with_whole_trees(self.estimate, fitting, list(leaner), self.fits)

    def choices(self, route: Route) -> dict[str, Choice]:
        fastest, longest = self._fastest, self.estimate.data.longest_row
        if self.engine.micro_batch_tokens != "auto":
            size = ASKED
        elif route.micro_batch_tokens == fastest:
            size = "larger is no faster on this device"
        elif longest <= route.micro_batch_tokens <= _with_headroom(longest):
            size = f"to hold the longest row, of {longest:,} tokens"
        else:
            size = "the largest that fits in memory"
        if route.mlp_tokens:
            chunked = "all but attention" if route.tiled else "the MLP"
            size += (
                f"; to save memory, {chunked} takes {route.mlp_tokens:,} at a time and the head {route.head_tokens:,}"
            )
        if route.tree_tokens:
            size += f"; rows that share a long prefix go together, up to {route.tree_tokens:,}"
        layers = {self._layers: "all", 0: "none"}.get(route.recompute, route.recompute)
        recompute = Choice(layers, "the fewest layers that fit" if route.recompute else "the activations fit in memory")
        if self.engine.recompute != "auto":
            recompute = Choice(self.engine.recompute, ASKED)
        offload = Choice(level_of(route), describe_offload(route, self.device))
        if self.engine.offload != "auto":
            offload = Choice(offload.choice, ASKED if offload.choice == "none" else f"{ASKED}; {offload.reason}")
        is_asked = self._limit_reason == ASKED
        limit = self.engine.memory_limit if is_asked else gigabytes(self.limit).replace(" ", "")
        return {
            "recompute": recompute,
            "offload": offload,
            "micro_batch_tokens": Choice(route.micro_batch_tokens, size),
            "memory_limit": Choice(limit, f"{self._limit_reason}; the peak will be about {self.expected(route)}"),
        }

    def smaller(self, route: Route, failed_tokens: int, longest_row: int) -> Route | None:
        """What to try once a pass of `failed_tokens` has run out of memory, whatever the estimate said."""
        layers, route = self._layers, replace(route, graphs=False)
        if route.keeps_attention:
            return replace(route, keeps_attention=False)
        if route.tree_tokens and failed_tokens > max(route.micro_batch_tokens, longest_row):
            return replace(route, tree_tokens=min(failed_tokens, route.tree_tokens) // 2)
        route = replace(route, tree_tokens=0)
        if failed_tokens > longest_row and route.micro_batch_tokens > 1:
            return replace(route, micro_batch_tokens=max(1, min(failed_tokens, route.micro_batch_tokens) // 2))
        route = replace(route, micro_batch_tokens=min(route.micro_batch_tokens, failed_tokens))
        if route.recompute < layers:
            return replace(self._chunked(route), recompute=layers if route.recompute else -(-layers // 2))
        if self._can_tile(route) and not route.tiled:
            return replace(self._chunked(route), tiled=True)
        offloading = replace(route, offloads_activations=True)
        if offloading != route and self._may_offload_after_all(offloading):
            return offloading
        tightest = replace(route, mlp_tokens=_SMALLEST_CHUNK, head_tokens=_SMALLEST_CHUNK)
        return None if route.mlp_tokens == _SMALLEST_CHUNK else tightest

    def _may_offload_after_all(self, route: Route) -> bool:
        if self.engine.offload == "none" or offload_problem(self.estimate, "activations"):
            return False
        return self._has_room_to_offload(self.needs(route))

    def _has_room_to_offload(self, needs: Memory) -> bool:
        return needs.offloaded <= _SAFE_SHARE * self.offload_limit

    def _can_tile(self, route: Route) -> bool:
        """A tile's routers have no gradient outside it, and `expert` needs equal numbers of tiles."""
        mesh, recipe = self.estimate.mesh, self.estimate.recipe
        is_ruled_out = recipe.train.router_loss or mesh.expert > 1 or self.engine.cuda_graphs is True
        return route.kernels != "off" and bool(self._layers) and not is_ruled_out

    def _fastest_first(self, route: Route, can_recompute: bool) -> Iterator[Route]:
        """Offloading activations costs less than the smallest sizes do, and those less than moving weights."""
        levels, has_adapter = usable_levels(self.estimate), bool(self.estimate.recipe.lora)
        for pair in (("none", "activations"), ("weights", "all")):
            routes = [at_level(route, level, has_adapter=has_adapter) for level in pair if level in levels]
            sized = [self._sizes(each, can_recompute) for each in routes]
            yield from (each for quick, _ in sized for each in quick)
            yield from (each for _, slow in sized for each in slow)

    def _sizes(self, route: Route, can_recompute: bool) -> tuple[list[Route], list[Route]]:
        """The quick sizes that the recipe allows, and the slow ones. `route.micro_batch_tokens` is 1 if rows must go
        alone."""
        fastest, longest = self._fastest, self.estimate.data.longest_row
        asked, sizes = self.layers_asked_for(), [max(fastest, _with_headroom(longest))]
        while sizes[-1] > longest:
            sizes.append(max(longest, sizes[-1] // 2))
        if route.micro_batch_tokens == 1 or self.engine.micro_batch_tokens != "auto":
            sizes = [1 if route.micro_batch_tokens == 1 else int(self.engine.micro_batch_tokens)]
        head = max(_SMALLEST_CHUNK, _HEAD_CHUNK_LOGITS[self.device] // self.estimate.model.vocabulary)
        slots = self._sampler_slots(route)
        route = replace(route, recompute=asked or 0, mlp_tokens=None, head_tokens=head, sampler_slots=slots)
        slow = _STREAMED_MICRO_BATCH[self.device] if route.streams_weights else self._slow
        quick = [size for size in sizes if size >= slow] or sizes[:1]
        most = self._layers if asked is None and can_recompute else route.recompute
        tilings = [False, True] if most == self._layers and self._can_tile(route) else [False]
        leanest = replace(self._chunked(route), recompute=most, micro_batch_tokens=quick[-1])
        if route.offloads_activations:
            if most < self._layers:
                return [], []
            quickest = [replace(leanest, micro_batch_tokens=size, tiled=x) for x in tilings[::-1] for size in quick]
        else:
            quickest = [replace(route, micro_batch_tokens=size) for size in quick]
            quickest += [replace(leanest, recompute=count) for count in range(route.recompute, most)]
            quickest += [replace(leanest, tiled=is_tiled) for is_tiled in tilings]
        leanest = replace(leanest, mlp_tokens=2 * _SMALLEST_CHUNK, head_tokens=_SMALLEST_CHUNK)
        smaller = sizes[len(quick) - 1 :]
        return quickest, [replace(leanest, micro_batch_tokens=size, tiled=x) for size in smaller for x in tilings]

    def _chunked(self, route: Route) -> Route:
        if route.mlp_tokens:
            return route
        head = max(_SMALLEST_CHUNK, route.head_tokens // 4)
        return replace(route, mlp_tokens=_TIGHT_MLP_TOKENS[self.device], head_tokens=head)

    def _refusal(self, route: Route, needs: Memory) -> DoesNotFit:
        cause = f"this run needs about {needs}, and the limit is {gigabytes(self.limit)} ({self._limit_reason})"
        cause += f", of which a plan may use {_SAFE_SHARE:.0%}"
        offload_room = self._offload_room(route)
        if offload_room or not self._has_room_to_offload(needs):
            cause += f"; the {self._offload_place} has {gigabytes(self.offload_limit)} free for each process"
        ways = [*self._recipes_that_fit(route), self._device_that_fits(needs)]
        more = [f"{gigabytes(offload_room)} free on the {self._offload_place} for each process"] if offload_room else []
        refusal = DoesNotFit("engine.memory_limit", cause, listed_ways([*more, *ways]))
        refusal.needs = needs
        refusal.ways = ways
        refusal.offload_room = offload_room
        return refusal

    @property
    def _offload_place(self) -> str:
        return "disk" if self.device == "cpu" else "host"

    def _recipes_that_fit(self, route: Route) -> Iterator[str]:
        """Yields the recipe changes that would each be enough, with what the run would then need."""
        # The weights may have been loaded whole, for a faster route that then did not match.
        if (fitting := self.fastest_that_fits(route)) and fitting.streams_weights:
            yield f"`engine.offload: {level_of(fitting)}`"
        for change, estimate in leaner_recipes(self.estimate):
            other, level = MemoryPlanner(estimate), estimate.recipe.engine.offload
            is_refused = level != "auto" and offload_problem(estimate, level)
            if not is_refused and (fitting := other.fastest_that_fits(route)):
                yield f"{change} ({gigabytes(other.needs(fitting).peak)})"
        recipe, data = self.estimate.recipe, self.estimate.data
        sampled = settings.max_new_tokens if (settings := generation_settings(recipe)) else 0
        for longest in (data.longest_row * eighths // 8 for eighths in (7, 6, 5, 4, 3, 2, 1)):
            # The key counts neither what is sampled nor the other side of a pair.
            length = (longest - sampled) // max(1, len(method_of(recipe).rows.sides))
            other = MemoryPlanner(replace(self.estimate, data=replace(data, longest_row=longest)))
            if length > 1 and not recipe.grpo.has_tools and other.fastest_that_fits(route):
                yield f"rows of at most {length:,} tokens (`data.max_length`, with `data.overflow`)"
                return

    def _offload_room(self, route: Route) -> float | None:
        """What the host or disk would need for a plan that fits the device. None if there is no such plan."""
        all_needs = map(self.needs, self._fastest_first(route, can_recompute=True))
        least = min((each.offloaded for each in all_needs if each.peak <= _SAFE_SHARE * self.limit), default=0)
        return _enough_for(least) if least > _SAFE_SHARE * self.offload_limit else None

    def _device_that_fits(self, needs: Memory) -> str:
        """A limit is offered only if this machine can give it."""
        room = _enough_for(needs.peak)
        if not self._has_room_to_offload(needs):
            return "a smaller model"
        if room <= self._free:
            return f"a limit of {gigabytes(room)}, or a smaller model"
        return f"a device with {gigabytes(room)} free for each process, or a smaller model"


def listed_ways(ways: list[str]) -> str:
    return "\n".join(["any one of these is enough:", *ways])


def _enough_for(count: int) -> float:
    """A limit that holds so many bytes, also once it is rounded and the next start has taken a little more."""
    return count / _SAFE_SHARE + 0.08e9


def _with_headroom(longest_row: int) -> int:
    """A third more than the longest row, which lets rows share a long prefix for little more memory."""
    return -(-longest_row * 4 // 3 // 64) * 64
