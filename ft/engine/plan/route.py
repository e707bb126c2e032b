"""Chooses the route through the model, for training and for evaluation: the head, packing, attention and kernels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ft.backends.attention import BACKENDS, TUNED, Backend, backend_problem, fastest_first, plain_scores_problem
from ft.backends.hardware import Hardware, Probe
from ft.backends.kernels import KERNELS, SCANS, Kernels, scan_problem
from ft.engine.core.facts import ModelFacts
from ft.engine.core.plan import PLAIN_ROUTE, Choice, Route
from ft.engine.plan.attention import AttentionTimings, Autotune, needs_of
from ft.engine.plan.reasons import ASKED, cannot, listed
from ft.recipes.schema import Engine

# Compares a route with plain PyTorch on the real weights. Returns how it differs, or None.
Compare = Callable[[Route], str | None]
_SEVERAL_ROWS = 1024  # stands for the size of a micro-batch until memory has been planned
_INFERENCE_TOKENS = {"cpu": 768, "mps": 2048, "cuda": 8192}


@dataclass
class RouteChooser:
    """Takes the fastest option for each part that this machine has and that `compare` accepts."""

    engine: Engine
    hardware: Hardware
    model: ModelFacts
    dtype: str
    probe: Probe
    autotune: Autotune | None = None
    requires_graphs: bool = False
    may_time: bool = True  # else only timings that are cached count

    def __post_init__(self) -> None:
        self.needs = needs_of(self.model.layers, self.dtype)

    def choose(self, compare: Compare) -> tuple[Route, dict[str, Choice]]:
        """The route, with its sizes still to be planned, and the reason for each choice."""
        head_problem = compare(replace(PLAIN_ROUTE, chunked_head=True))
        route = replace(PLAIN_ROUTE, chunked_head=not head_problem, apart_above=self.model.rope_switches_above)
        tokens = 1 if self.engine.micro_batch_tokens == 1 else _SEVERAL_ROWS
        route, choices = self._layout(replace(route, micro_batch_tokens=tokens), compare)
        route, kernels = self._kernels(route, compare)
        route, scan = self._scan(route, compare)
        choices["kernels"] = kernels.adding(scan).adding(
            head_problem and f"the model's own head, because ours {head_problem}"
        )
        return route, choices

    def for_inference(self, compare: Compare, *, may_join: bool = True) -> Route:
        """A route for passes without gradients, whose sizes need no memory plan. Joining copies the weights."""
        route = self.choose(lambda route: None)[0]
        route = self.choose(compare)[0] if compare(route) else route
        if may_join and route.kernels != "off" and not compare(replace(route, joined=True)):
            route = replace(route, joined=True)
        tokens = _INFERENCE_TOKENS[self.hardware.device] if route.micro_batch_tokens > 1 else 1
        return replace(route, micro_batch_tokens=tokens)

    def _layout(self, route: Route, compare: Compare) -> tuple[Route, dict[str, Choice]]:
        engine = self.engine
        rejected_for: dict[str, str] = {}
        sharing_problem = None
        for backend in self._flat_backends(rejected_for):
            for share in (True, False) if engine.share_prefixes == "auto" else (engine.share_prefixes,):
                usual = "packed" if self.requires_graphs else "padding_free"
                packing = usual if engine.packing == "auto" else engine.packing
                flat = replace(route, packing=packing, attention=backend, share_prefixes=share)
                if problem := compare(flat):
                    rejected_for[backend], sharing_problem = problem, problem
                    continue
                rejected_for.pop(backend, None)
                sharing = "a prefix that several rows have is computed once" if share else f"sharing {sharing_problem}"
                reasons = "rows go end to end, so no token is padding", sharing
                return flat, self._layout_choices(flat, *reasons, listed(rejected_for) or "the fastest here")
        if engine.packing != "padded":
            self._refuse_explicit_flat(rejected_for)
        why = f"a flat row {rejected_for['sdpa']}" if "sdpa" in rejected_for else ""
        problem = plain_scores_problem(self.needs) or compare(replace(route, attention="sdpa"))
        if problem and engine.attention == "sdpa":
            raise cannot("attention", "sdpa", problem)
        padded = replace(route, attention="eager" if problem else "sdpa")
        if problem and (batch_problem := compare(padded)):
            if engine.micro_batch_tokens not in ("auto", 1):
                leak = f"lets rows share a batch, which {batch_problem}"
                raise cannot("micro_batch_tokens", engine.micro_batch_tokens, leak)
            padded = replace(padded, micro_batch_tokens=1)
        attention = f"the model's own; its sdpa {problem}" if problem else "the model's own, with a padding mask"
        return padded, self._layout_choices(padded, why, "padded rows cannot share", attention)

    def _flat_backends(self, rejected_for: dict[str, str]) -> Iterator[str]:
        """Yields the usable backends lazily, so that a slower one is never probed when a faster one works."""
        if self.engine.packing == "padded":
            return
        asked = TUNED if self.requires_graphs else self.engine.attention
        others = sorted({layer.mixer for layer in self.model.layers if not layer.takes_flat_rows})
        leak = f"would leak between rows in the model's {others[0]} layers" if others else None
        if self.model.tower:
            leak = self.model.tower.flat_problem or leak
        usual = self._worth_trying({name: BACKENDS[name] for name in fastest_first(self.hardware)})
        candidates = usual if asked == "auto" else [asked]
        for backend in [TUNED, *candidates] if asked == "auto" and self._can_autotune else candidates:
            problem = leak or backend_problem(backend, self.hardware, self.needs, self.probe)
            if not problem and backend == TUNED and asked == "auto" and self.timings is None:
                problem = "differed from plain PyTorch when it was timed"
            if problem:
                rejected_for[backend] = problem
            else:
                yield backend

    @property
    def _can_autotune(self) -> bool:
        return self.hardware.device == "cuda" and not self.hardware.triton_interpreter and self.autotune is not None

    @cached_property
    def alternatives(self) -> tuple[str, ...]:
        if self.engine.attention != "auto":
            return ()
        names = fastest_first(self.hardware)
        usable = (name for name in names if not backend_problem(name, self.hardware, self.needs, self.probe))
        return next(usable), *(name for name, backend in BACKENDS.items() if backend.equal_rows_only)

    @cached_property
    def timings(self) -> AttentionTimings | None:
        """Times the tuned backend, which must have passed its probe. None if it gave wrong results."""
        if not (self.autotune and self._can_autotune and self.model.is_worth_compiling):
            return AttentionTimings({})
        timings = self.autotune(self.alternatives, self.needs, self.may_time)
        if isinstance(timings, str):
            return AttentionTimings({}, timings)
        return AttentionTimings(timings) if all(TUNED in each["milliseconds"] for each in timings.values()) else None

    def _refuse_explicit_flat(self, rejected_for: dict[str, str]) -> None:
        engine = self.engine
        problem = rejected_for.get("sdpa") or list(rejected_for.values())[-1]
        if self.requires_graphs:
            raise cannot("cuda_graphs", "true", f"needs ft's Triton attention, which {problem}")
        if engine.attention not in ("auto", "sdpa"):
            raise cannot("attention", engine.attention, problem)
        if engine.packing != "auto":
            raise cannot("packing", engine.packing, problem)
        if engine.share_prefixes is True:
            raise cannot("share_prefixes", "true", problem)

    def _layout_choices(self, route: Route, packing: str, sharing: str, attention: str) -> dict[str, Choice]:
        reasons = {"packing": packing, "share_prefixes": sharing, "attention": attention}
        return {
            key: Choice(getattr(route, key), reason if getattr(self.engine, key) == "auto" else ASKED)
            for key, reason in reasons.items()
        }

    def _kernels(self, route: Route, compare: Compare) -> tuple[Route, Choice]:
        asked, rejected_for = self.engine.kernels, {}
        for name in self._worth_trying(KERNELS) if asked == "auto" else [asked]:
            problem, fix = KERNELS[name].problem(self.hardware, self.dtype, self.probe, asked != "auto") or (None, "")
            if not (problem := problem or (compare(replace(route, kernels=name)) if name != "off" else None)):
                break
            if asked != "auto":
                raise cannot("kernels", name, problem, fix)
            rejected_for[name] = problem
        choice = Choice(name, KERNELS[name].description if asked == "auto" else ASKED)
        return replace(route, kernels=name), choice.adding(listed(rejected_for))

    def _scan(self, route: Route, compare: Compare) -> tuple[Route, str]:
        """Picks what runs the recurrent layers. Also returns the reason for the plan."""
        if not self.model.has_scans or route.packing == "padded":
            return route, ""
        name = route.kernels
        if name not in SCANS:
            return route, "recurrent layers in PyTorch"
        problem = scan_problem(self.hardware) or compare(replace(route, scan=name))
        if problem:
            return route, f"recurrent layers in PyTorch, because {SCANS[name]} {problem}"
        return replace(route, scan=name), f"recurrent layers in {SCANS[name]}"

    def _worth_trying(self, options: Mapping[str, Backend | Kernels]) -> list[str]:
        tries_c = self.hardware.device == "cpu" and self.model.is_worth_compiling
        return [name for name, option in options.items() if tries_c or not option.is_compiled_c]
