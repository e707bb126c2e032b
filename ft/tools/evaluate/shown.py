"""How an evaluation is put before people, on the terminal, in a report and on a model card."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

SHARES = (
    *("exact_match", "label_accuracy", "macro_f1", "tool_call_match"),
    *("preference_accuracy", "margin_accuracy", "pair_accuracy", "cut_off"),
)
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "ter", "failed_calls")
_NEITHER_IS_BETTER = ("metrics/", "tool_calls")
_VERDICT_BY = ("reward", "tool_call_match", "exact_match")
_NAMED = {"base": "the base", "tuned": "the tuned model", "export": "the export"}

Summary = dict[str, Any]


def heading(summary: Summary) -> str:
    rows = f"{summary['rows']:,} row{'s' * (summary['rows'] != 1)} of {summary['data']}" if summary["rows"] else "Tasks"
    step, system = summary.get("checkpoint"), summary.get("system")
    framing = "" if system is None else f"with {'another' if system else 'no'} system prompt"
    export = summary.get("exported") and f"with the export {summary['exported']}"
    return ", ".join(filter(None, [rows, "" if step is None else f"at step {step:,}", framing, export]))


def sides(summary: Summary) -> list[str]:
    return [side for side in _NAMED if summary.get(side)]


def figure_rows(summary: Summary, *, with_intervals: bool = False) -> list[tuple[str, ...]]:
    """Each figure that applies, with its value for each side."""

    def cell(name: str, side: str) -> str:
        interval = summary.get("intervals", {}).get(side, {}).get(name) if with_intervals else None
        return written(summary[side].get(name), interval, is_share=name in SHARES)

    def applies(name: str) -> bool:
        values = [summary[side].get(name) for side in sides(summary)]
        return any(values) if name == "cut_off" else any(value is not None for value in values)

    return [
        (_spelled(name), *(cell(name, side) for side in sides(summary))) for name in filter(applies, summary["tuned"])
    ]


def written(value: float | None, interval: Sequence[float] | None = None, *, is_share: bool = True) -> str:
    if value is None:
        return "-"
    ends = [f"{100 * end:.0f}" if is_share else f"{end:z.3g}" for end in interval or ()]
    return (f"{value:.1%}" if is_share else f"{value:z.4f}") + (f" ({' to '.join(ends)})" if ends else "")


def verdicts(summary: Summary) -> list[str]:
    """A sentence on the tuned model against the base, and one on the export against the tuned model."""
    sentences = []
    for new, found in summary.get("differences", {}).items():
        old, kinds = "base" if new == "tuned" else "tuned", dict[str, list[str]]()
        for name, each in found.items():
            is_better = (each["difference"] < 0) == name.endswith(_LOWER_IS_BETTER)
            kind = "" if not each["is_clear"] else "better" if is_better else "worse"
            kind = (
                ("higher" if each["difference"] > 0 else "lower")
                if kind and name.startswith(_NEITHER_IS_BETTER)
                else kind
            )
            kinds.setdefault(kind, []).extend([_spelled(name)] * (name != "cut_off"))
        unclear, clear = kinds.pop("", []), [f"{kind} in {_listed(names)}" for kind, names in kinds.items() if names]
        if clear:
            rest = f" In {_listed(unclear)} these rows cannot tell them apart." if unclear else ""
            sentences.append(f"Against {_NAMED[old]}, {_NAMED[new]} is {', and '.join(clear)}.{rest}")
        elif unclear:
            sentences.append(f"On these rows, {_NAMED[old]} and {_NAMED[new]} cannot be told apart.")
    return sentences


def notable_answers(answers: Iterable[dict[str, Any]], count: int) -> list[tuple[str, dict[str, Any]]]:
    """Some of each kind, with its name. They are spread over the rows, which are often sorted."""
    kinds: dict[str, list[dict[str, Any]]] = {name: [] for name in ("better", "worse", "wrong", "no match", "changed")}
    for each in answers:
        tuned = each["tuned"]
        base = each.get("base", tuned)
        name = next((name for name in _VERDICT_BY if name in base and name in tuned), None)
        gain, is_missed = (tuned[name] - base[name], name != "reward" and not tuned[name]) if name else (0, False)
        if gain or (is_missed and ("label" in tuned or base is tuned)):
            kinds["better" if gain > 0 else "worse" if gain < 0 else "wrong"].append(each)
        elif base["answer"].strip() != tuned["answer"].strip():
            kinds["no match" if is_missed else "changed"].append(each)
    spread = [[(kind, each) for each in found[:: len(found) // max(1, count) or 1]] for kind, found in kinds.items()]
    return list(filter(None, chain.from_iterable(zip_longest(*spread))))[:count]


def weakest_first(labels: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return sorted(labels["classes"].items(), key=lambda item: (item[1]["f1"], -item[1]["rows"]))


def last_words(prompt: Any) -> str:
    """What was asked last."""
    return str(prompt[-1].get("content", "") if isinstance(prompt, list) and prompt else prompt)


def episode_turns(messages: Iterable[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each part of an episode as its kind (`reasoning`, `says`, `calls` or `reply`) and its text."""
    turns = []
    for message in messages:
        reasoning = message.get("reasoning_content") or message.get("thinking")
        turns += [("reasoning", reasoning), ("reply" if message["role"] == "tool" else "says", message["content"])]
        for call in (each["function"] for each in message.get("tool_calls", ())):
            turns.append(("calls", f"{call['name']} {json.dumps(call['arguments'], ensure_ascii=False, default=str)}"))
    return [(kind, text) for kind, text in turns if text]


def _spelled(name: str) -> str:
    return name.replace("_", " ").replace("f1", "F1") if name in (*SHARES, "tool_calls", "failed_calls") else name


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
