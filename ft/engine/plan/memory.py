"""Picks the fastest sizes that fit: the micro-batch, the chunks of the MLP and head, and the layers to recompute."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ft.engine.core.mesh import MeshSizes
from ft.engine.core.plan import Choice, Memory, Route
from ft.engine.plan.estimate import Estimator
from ft.engine.plan.reasons import ASKED
from ft.errors import UserError
from ft.recipes.schema import generation_settings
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


class DoesNotFit(UserError):
    needs: Memory  # with the smallest sizes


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
        self.limit = min(asked, hardware.total_memory) if asked else free
        self._limit_reason = ASKED if asked == self.limit else "what the device has free"
        self._limit_reason += ", less vLLM's share" * (has_vllm and not asked)
        if asked and asked != self.limit:
            self._limit_reason = "all that the device has, which is less than the recipe's limit"

    @cached_property
    def sampler_slots(self) -> int:
        if not (settings := generation_settings(recipe := self.estimate.recipe)):
            return 0
        wanted = _MOST_SLOTS if recipe.train.batch_tokens else recipe.train.batch_size * settings.generations
        least = self.estimate(Route("padding_free", share_prefixes=True, micro_batch_tokens=1))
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

    def least(self, route: Route, can_recompute: bool = True) -> Memory:
        """The memory needed with the smallest sizes that the recipe allows."""
        return self.needs(self._smallest(route, can_recompute))

    def fits(self, route: Route) -> bool:
        return self.needs(route).peak <= _SAFE_SHARE * self.limit

    def fastest_that_fits(self, route: Route, *, can_recompute: bool = True) -> Route | None:
        return next(filter(self.fits, self._fastest_first(route, can_recompute)), None)

    def sized(self, route: Route, *, can_recompute: bool = True) -> Route:
        """`route` with its sizes filled in. What cannot fit is refused."""
        if fitting := self.fastest_that_fits(route, can_recompute=can_recompute):
            return fitting
        needs = self.least(route, can_recompute)
        cause = f"this run needs about {needs}, and the limit is {gigabytes(self.limit)} ({self._limit_reason})"
        refusal = DoesNotFit("engine.memory_limit", cause, self._ways_to_fit(route, needs))
        refusal.needs = needs
        raise refusal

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
            size += f"; to save memory, the MLP takes {route.mlp_tokens:,} at a time and the head {route.head_tokens:,}"
        layers = {self._layers: "all", 0: "none"}.get(route.recompute, route.recompute)
        recompute = Choice(layers, "the fewest layers that fit" if route.recompute else "the activations fit in memory")
        if self.engine.recompute != "auto":
            recompute = Choice(self.engine.recompute, ASKED)
        is_asked = self._limit_reason == ASKED
        limit = self.engine.memory_limit if is_asked else gigabytes(self.limit).replace(" ", "")
        return {
            "recompute": recompute,
            "micro_batch_tokens": Choice(route.micro_batch_tokens, size),
            "memory_limit": Choice(limit, f"{self._limit_reason}; the peak will be about {self.expected(route)}"),
        }

    def smaller(self, route: Route, failed_tokens: int, longest_row: int) -> Route | None:
        """What to try once a pass of `failed_tokens` has run out of memory, whatever the estimate said."""
        layers, route = self._layers, replace(route, graphs=False)
        if failed_tokens > longest_row and route.micro_batch_tokens > 1:
            return replace(route, micro_batch_tokens=max(1, min(failed_tokens, route.micro_batch_tokens) // 2))
        route = replace(route, micro_batch_tokens=min(route.micro_batch_tokens, failed_tokens))
        if route.recompute < layers:
            return replace(self._chunked(route), recompute=layers if route.recompute else -(-layers // 2))
        tightest = replace(route, mlp_tokens=_SMALLEST_CHUNK, head_tokens=_SMALLEST_CHUNK)
        return None if route.mlp_tokens == _SMALLEST_CHUNK else tightest

    def _fastest_first(self, route: Route, can_recompute: bool) -> Iterator[Route]:
        """Yields the sizes that the recipe allows. `route.micro_batch_tokens` is 1 if rows must go alone."""
        fastest, slow, longest = self._fastest, self._slow, self.estimate.data.longest_row
        asked, sizes = self.layers_asked_for(), [max(fastest, _with_headroom(longest))]
        while sizes[-1] > longest:
            sizes.append(max(longest, sizes[-1] // 2))
        if route.micro_batch_tokens == 1 or self.engine.micro_batch_tokens != "auto":
            sizes = [1 if route.micro_batch_tokens == 1 else int(self.engine.micro_batch_tokens)]
        head = max(_SMALLEST_CHUNK, _HEAD_CHUNK_LOGITS[self.device] // self.estimate.model.vocabulary)
        slots = self.sampler_slots
        route = replace(route, recompute=asked or 0, mlp_tokens=None, head_tokens=head, sampler_slots=slots)
        quick = [size for size in sizes if size >= slow] or sizes[:1]
        yield from (replace(route, micro_batch_tokens=size) for size in quick)
        route = self._chunked(replace(route, micro_batch_tokens=quick[-1]))
        most = self._layers if asked is None and can_recompute else route.recompute
        yield from (replace(route, recompute=count) for count in range(route.recompute, most + 1))
        route = replace(route, recompute=most, mlp_tokens=2 * _SMALLEST_CHUNK, head_tokens=_SMALLEST_CHUNK)
        yield from (replace(route, micro_batch_tokens=size) for size in sizes[len(quick) - 1 :])

    def _chunked(self, route: Route) -> Route:
        if route.mlp_tokens:
            return route
        head = max(_SMALLEST_CHUNK, route.head_tokens // 4)
        return replace(route, mlp_tokens=_TIGHT_MLP_TOKENS[self.device], head_tokens=head)

    def _smallest(self, route: Route, can_recompute: bool = True) -> Route:
        return list(self._fastest_first(route, can_recompute))[-1]

    def _ways_to_fit(self, route: Route, needs: Memory) -> str:
        """Lists the recipe changes that would each be enough, with what the run would then need."""
        ways = []
        for change, estimate in self._changes():
            other = MemoryPlanner(estimate)
            if other.fits(smallest := other._smallest(route)):
                ways.append(f"{change} ({gigabytes(other.needs(smallest).peak)})")
        for length in (self.estimate.data.longest_row * eighths // 8 for eighths in (7, 6, 5, 4, 3, 2, 1)):
            other = MemoryPlanner(replace(self.estimate, data=replace(self.estimate.data, longest_row=max(2, length))))
            if other.fastest_that_fits(route):
                ways.append(f"rows of at most {length:,} tokens (`data.max_length`, with `data.overflow`)")
                break
        room = gigabytes(needs.peak / _SAFE_SHARE + 0.05e9)
        return "\n".join(["any one of these is enough:", *ways, f"a limit of {room}, or a smaller model"])

    def _changes(self) -> Iterator[tuple[str, Estimator]]:
        estimate, recipe = self.estimate, self.estimate.recipe

        def changed(**blocks: dict[str, object]) -> Estimator:
            update = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in blocks.items()}
            return replace(estimate, recipe=recipe.model_copy(update=update))

        if fixed := {key: "auto" for key in ("recompute", "micro_batch_tokens") if getattr(self.engine, key) != "auto"}:
            yield " and ".join(f"`engine.{key}: auto`" for key in fixed), changed(engine=dict(fixed))
        if not recipe.lora:
            lora = type(recipe).model_fields["lora"].default
            model = replace(estimate.model, adapter_parameters=estimate.model.parameters // 50)
            with_lora = recipe.model_copy(update={"lora": lora})
            yield "LoRA, in place of `lora: false`", replace(estimate, recipe=with_lora, model=model)
            if recipe.train.optimizer == "adamw" and not estimate.is_sharded:
                yield "`train.optimizer: adamw_8bit`", changed(train={"optimizer": "adamw_8bit"})
        elif recipe.model.quantize != "4bit" and not estimate.is_sharded:
            yield "`model.quantize: 4bit`", changed(model={"quantize": "4bit"})
        if estimate.mesh.ddp > 1 and not recipe.model.quantize and recipe.engine.parallel == "ddp":
            yield "`engine.parallel: fsdp`", replace(estimate, mesh=MeshSizes(fsdp=estimate.mesh.ddp))
        if estimate.dtype == "float32" and (self.device != "cuda" or estimate.hardware.fast_bf16):
            yield "`model.dtype: bfloat16`", replace(estimate, dtype="bfloat16")


def _with_headroom(longest_row: int) -> int:
    """A third more than the longest row, which lets rows share a long prefix for little more memory."""
    return -(-longest_row * 4 // 3 // 64) * 64
