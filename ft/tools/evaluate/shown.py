"""How an evaluation is put before people, on the terminal, in a report and on a model card."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

REWARD = "reward"  # the figure: the weighted sum of a run's rewards
DRIFT = "drift"
SHARES = (
    *("exact_match", "label_accuracy", "macro_f1", "tool_call_match", "valid_json"),
    *("preference_accuracy", "margin_accuracy", "pair_accuracy", "cut_off"),
)
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "ter", "failed_calls")
_NEITHER_IS_BETTER = ("metrics/", "tool_calls")
_VERDICT_BY = (REWARD, "tool_call_match", "exact_match")
_NAMED = {"base": "the base", "tuned": "the tuned model", "export": "the export"}
_PASS_AT = "pass_at_"
FIELD = "fields/"  # before a field's name, where it stands among the other figures
_UNDER = {"own": "under the schema", "given": "under another schema", "off": "without the schema"}

Summary = dict[str, Any]


def heading(summary: Summary) -> str:
    rows = f"{_counted(summary['rows'], 'row')} of {summary['data']}" if summary["rows"] else "Tasks"
    step = summary.get("checkpoint")
    system = summary.get("system")
    parts = [
        rows,
        summary.get("against") and f"against {summary['against']}",
        step is not None and f"at step {step:,}",
        system is not None and f"with {'another' if system else 'no'} system prompt",
        _UNDER.get(summary.get("schema") or ""),
        summary.get("exported") and f"with the export {summary['exported']}",
        summary.get("answers") and decoding(summary),
    ]
    return ", ".join(part for part in parts if part)


def decoding(summary: Summary) -> str:
    if not (samples := summary.get("samples")):
        return "with greedy answers"
    return f"with {_counted(samples, 'sampled answer')} for each, at temperature {summary['temperature']:g}"


def caveats(summary: Summary) -> list[str]:
    """What has to be known of the rows in order to believe the figures."""
    models = "one of the models" if summary.get("against") else "the model"
    sentences = []
    if summary.get("is_held_out") is False:
        sentences.append(
            f"These rows are not held out: {models} was trained on all of them, so expect less on new ones."
        )
    elif trained := summary.get("trained_rows"):
        sentences.append(f"Left out, because {models} was trained on their prompts: {_counted(trained, 'row')}.")
    if turns := summary.get("trained_turns"):
        asked = f"Not asked, because {models} was trained on chats that begin alike: {_counted(turns, 'turn')}."
        sentences.append(f"{asked} The loss is of whole rows, and includes those.")
    if summary["rows"] and summary.get("is_held_out", True) is None:
        sentences.append(f"Not all that {models} was trained on is known, so these rows may not be held out.")
    if chosen := summary.get("chosen_by"):
        rows = "These rows" if chosen["rows"] == summary["rows"] else f"{chosen['rows']:,} of these rows"
        among = {"trials": "the sweep's trials", "steps": "the run's checkpoints"}[chosen["among"]]
        sentences.append(f"{rows} chose this model among {among}, so its figures may be a little too good.")
    if missing := summary.get("missing_rewards"):
        sentences.append(f"There is no total reward, because {missing:,} of the run's rewards cannot be found again.")
    if summary.get("without_teacher") and summary["tuned"]["loss"] is not None:
        sentences.append("The loss here is the cross-entropy, and not the divergence from the teacher.")
    if "row_loss" in summary["tuned"]:
        sentences.append("The models cut the answers into other tokens, so row_loss compares them, and loss does not.")
    if names := summary.get("passes_by"):
        sentences.append(f"A sample passes by {_listed([_spelled(name, summary) for name in names])}.")
    return sentences


def sides(summary: Summary) -> list[str]:
    return [side for side in _NAMED if summary.get(side)]


def titles(summary: Summary) -> dict[str, str]:
    """What each side's column is called."""
    other = {"base": f"base ({summary['against']})"} if summary.get("against") else {}
    return {side: other.get(side, side) for side in sides(summary)}


def figure_rows(summary: Summary, *, with_intervals: bool = False) -> list[tuple[str, ...]]:
    """Each figure that applies, with its value for each side."""

    figures = {side: _flattened(summary[side]) for side in sides(summary)}

    def cell(name: str, side: str) -> str:
        interval = summary.get("intervals", {}).get(side, {}).get(name) if with_intervals else None
        if name == DRIFT and not figures[side].get(name):  # a base's is 0 by definition
            interval = None
        return written(figures[side].get(name), interval, is_share=name in SHARES or name.startswith((_PASS_AT, FIELD)))

    def applies(name: str) -> bool:
        values = [figures[side].get(name) for side in sides(summary)]
        return any(values) if name == "cut_off" else any(value is not None for value in values)

    def title(name: str) -> str:
        how = "sampled" if summary.get("samples") else "greedy"
        return f"{how} {name}" if name == REWARD else _spelled(name, summary)

    names = dict.fromkeys(name for side in ("tuned", *sides(summary)) for name in figures[side])
    return [(title(name), *(cell(name, side) for side in sides(summary))) for name in filter(applies, names)]


def written(value: float | None, interval: Sequence[float] | None = None, *, is_share: bool = True) -> str:
    if value is None:
        return "-"
    ends = [f"{100 * end:.0f}" if is_share else f"{end:z.3g}" for end in interval or ()]
    return (f"{value:.1%}" if is_share else f"{value:z.4f}") + (f" ({' to '.join(ends)})" if ends else "")


def verdicts(summary: Summary) -> list[str]:
    """A sentence on the tuned model against the base, and one on the export against the tuned model."""
    named = _NAMED | {"base": summary.get("against") or _NAMED["base"]}
    sentences = []
    for new, found in summary.get("differences", {}).items():
        old = "base" if new == "tuned" else "tuned"
        kinds: dict[str, list[str]] = {}
        for name, each in found.items():
            if name not in ("cut_off", DRIFT):  # any training drifts, and not on these rows
                kinds.setdefault(_kind_of_change(name, each), []).append(_spelled(name, summary))
        unclear = kinds.pop("", [])
        if clear := [f"{kind} in {_listed(names)}" for kind, names in kinds.items()]:
            rest = f" In {_listed(unclear)} these rows cannot tell them apart." if unclear else ""
            sentences.append(f"Against {named[old]}, {named[new]} is {', and '.join(clear)}.{rest}")
        elif unclear:
            sentences.append(f"On these rows, {named[old]} and {named[new]} cannot be told apart.")
    if summary.get("against") and (changes := summary["changes"]) and any(changes.values()):
        sentences.append(
            f"{_counted(len(changes['better']), 'row')} got better, and {len(changes['worse']):,} got worse."
        )
    return sentences


def gain(line: dict[str, Any]) -> float:
    """How much better the tuned model's answer is than the base's. Where they match alike, their labels decide."""
    tuned = line["tuned"]
    base = line.get("base", tuned)
    names = [name for name in _VERDICT_BY if name in base and name in tuned][:1]
    names += ["label_accuracy"] * ("label" in base and "label" in tuned)
    return next(filter(None, (tuned[name] - base[name] for name in names)), 0)


def notable_answers(
    answers: Iterable[dict[str, Any]], count: int, *, worse_first: bool = False
) -> list[tuple[str, dict[str, Any]]]:
    """Some of each kind, with its name. They are spread over the rows, which are often sorted."""
    kinds: dict[str, list[dict[str, Any]]] = {name: [] for name in ("better", "worse", "wrong", "no match", "changed")}
    for each in answers:
        tuned = each["tuned"]
        base = each.get("base", tuned)
        name = next((name for name in _VERDICT_BY if name in base and name in tuned), REWARD)
        is_missed = name != REWARD and not tuned[name]
        if gained := gain(each):
            kinds["better" if gained > 0 else "worse"].append(each)
        elif is_missed and ("label" in tuned or base is tuned):
            kinds["wrong"].append(each)
        elif base["answer"].strip() != tuned["answer"].strip():
            kinds["no match" if is_missed else "changed"].append(each)
    spread = {kind: [(kind, x) for x in found[:: len(found) // max(1, count) or 1]] for kind, found in kinds.items()}
    first = spread.pop("worse") if worse_first else []
    return [*first, *filter(None, chain.from_iterable(zip_longest(*spread.values())))][:count]


def answer_of(side: dict[str, Any]) -> str:
    """One side's answer, with its likeliest label if that is another."""
    is_other = side.get("label", side["answer"].strip()) != side["answer"].strip()
    return f"[likeliest label: {side['label']}] {side['answer']}" if is_other else side["answer"]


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


def _flattened(figures: dict[str, Any]) -> dict[str, Any]:
    fields = {FIELD + name: value for name, value in figures.get("fields", {}).items()}
    return {name: value for name, value in figures.items() if name != "fields"} | fields


def _kind_of_change(name: str, difference: dict[str, Any]) -> str:
    if not difference["is_clear"]:
        return ""
    if name.startswith(_NEITHER_IS_BETTER):
        return "higher" if difference["difference"] > 0 else "lower"
    is_lower_better = name.endswith(_LOWER_IS_BETTER) and not name.startswith(FIELD)
    return "better" if (difference["difference"] < 0) == is_lower_better else "worse"


def _spelled(name: str, summary: Summary) -> str:
    if name.startswith(FIELD):
        return f"field {name.removeprefix(FIELD)}"
    if name.startswith(_PASS_AT):
        return f"pass@{name.removeprefix(_PASS_AT).replace('k', str(summary['samples']))}"
    return (
        name.replace("_", " ").replace("f1", "F1").replace("json", "JSON")
        if name in (*SHARES, "tool_calls", "failed_calls")
        else name
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
