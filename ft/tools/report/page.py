"""`ft report`: one HTML page for one or more runs. It has no script and fetches nothing."""

import json
from collections import Counter
from datetime import timedelta
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from ft.engine.store.atomic import write_text
from ft.engine.store.folder import REPORT, RunFolder, is_report
from ft.engine.store.run import ANSWERS, EVALUATIONS, StoredRun
from ft.engine.store.spec import ModelSpec
from ft.engine.store.sweep import SweepRecord
from ft.errors import UserError
from ft.recipes.rules import spelled
from ft.recipes.shareable import shareable_value, shareable_values, without_folders
from ft.tools.evaluate import shown
from ft.tools.report import chart
from ft.tools.report.episodes import Prompt, read_episodes

_CURVES = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward, sampled",
    "idle_group_share": "Share of groups that are idle, with equal rewards",
    "skipped_share": "Share of prompts that are skipped, because they were idle",
    "cut_off_share": "Share of completions that are cut off",
    "entropy": "Entropy of a sampled token",
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "retain_kl": "Divergence from the base on its general text",
    "margin": "Margin",
    "eval_margin": "Evaluation margin",
    "accuracy": "Share of rows that are ranked right",
    "eval_accuracy": "Share of held-out rows that are right",
    "tools/call_frequency": "Tool calls in an episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "good_reward": "Reward of good answers",
    "bad_reward": "Reward of bad answers",
    "kl": "KL divergence",
    "completion_tokens": "Tokens in a completion",
    "speed": "Speed, in tokens a second",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}
_FACTS = (
    *("status", "method", "model", "steps", "reward", "eval reward", "idle groups", "cut off", "entropy"),
    *("loss", "eval loss", "time in steps", "tokens/s"),
)
_ANSWERS_SHOWN = 12
_WORSE_ROWS_SHOWN = 100
_SAMPLED_STEPS_SHOWN = 6
_PROMPTS_SHOWN = 50
_SHOWN_CHARACTERS = 2000


def write_report(runs: list[StoredRun], out: Path, *, overwrite: bool) -> None:
    """An earlier report is replaced. Another file only with `overwrite`."""
    try:
        if out.is_dir():
            raise UserError(str(out), "this is a folder", "name a file, such as report.html")
        if out.exists() and not (overwrite or is_report(out)):
            fix = "add `--overwrite` to replace it, or choose another `--out`"
            raise UserError(str(out), "this file is not an ft report", fix)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, render(runs))
    except OSError as error:
        raise UserError(str(out), f"cannot write it: {error.strerror}", "choose another `--out`") from None


def write_sweep_report(folder: Path, record: SweepRecord) -> None:
    """Each trial's curves are named by its values."""
    trials = [each for each in record.trials if RunFolder(folder / each.folder).record()]
    values = [", ".join(spelled(shareable_value(*x)) for x in each.overrides.items()) for each in trials]
    names = [
        f"{x.folder} ({own}){', the best' * (x.folder == record.best)}" for x, own in zip(trials, values, strict=True)
    ]
    write_text(folder / REPORT, render([StoredRun.open(folder / each.folder) for each in trials], names))


def render(runs: list[StoredRun], names: list[str] | None = None) -> str:
    source = (resources.files("ft.tools.report") / "page.html").read_text(encoding="utf-8")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    template = jinja2.Environment(autoescape=True, **options).from_string(source)
    counts = Counter(run.name for run in runs)
    names = names or [run.name if counts[run.name] == 1 else f"{run.name} ({at})" for at, run in enumerate(runs, 1)]
    curves = {**_CURVES, **{name: name for run in runs for name in _parts_of_the_reward(run)}}
    charts = [chart.lay_out(title, [_series(run, name) for run in runs]) for name, title in curves.items()]
    about = [_about(run, name) for run, name in zip(runs, names, strict=True)]
    page = template.render(
        runs=about,
        facts=[name for name in _FACTS if any(name in each["facts"] for each in about)],
        charts=list(filter(None, charts)),
        differences=_differences(runs),
        frame=chart,
        written=shown.written,
    )
    return page.encode(errors="backslashreplace").decode()  # a model can write half of a character


def _parts_of_the_reward(run: StoredRun) -> list[str]:
    names = dict.fromkeys(name for line in run.metrics for name in line if name.startswith("rewards/"))
    parts = [name for name in names if not name.endswith("_std")]
    return parts if len(parts) > 1 else []


def _series(run: StoredRun, name: str) -> list[chart.Point]:
    if name == "speed":
        return [(line["step"], line["tokens"] / line["seconds"]) for line in run.metrics if line.get("seconds")]
    return [(line["step"], line[name]) for line in run.metrics if isinstance(line.get(name), int | float)]


def _about(run: StoredRun, name: str) -> dict[str, Any]:
    steps = [line for line in run.metrics if "loss" in line]
    seconds = sum(line["seconds"] for line in steps)
    shipped = [line for line in run.metrics if not run.is_finished or line["step"] <= run.shipped_step]
    last = {key: value for line in shipped for key, value in line.items()}
    earlier = f"; step {run.shipped_step:,} ships" * (len(shipped) < len(run.metrics))
    on_trained = ", on rows that are not held out" * (not run.has_held_out_rows)
    facts = {
        "status": run.record["status"] + ", but did not help" * (run.has_helped is False),
        "method": run.recipe.method + (", LoRA" if run.recipe.lora else f", {ModelSpec.of(run.recipe).unfrozen}"),
        "model": without_folders(run.recipe.model.name),
        "steps": f"{len(steps):,}{earlier}",
        **(_reward_facts if "reward" in last else _loss_facts)(last, on_trained),
        "time in steps": str(timedelta(seconds=round(seconds))),
        "tokens/s": f"{sum(line['tokens'] for line in steps) / seconds:,.0f}" if seconds else "-",
    }
    return {
        "name": name,
        "facts": facts,
        "plan": [(key, spelled(each["choice"]), each["reason"]) for key, each in run.record["plan"].items()],
        "evaluations": [_evaluation(run, *each) for each in run.evaluations().items()],
        "episodes": _episodes(run),
        "samples": _samples(run),
        "recipe": yaml.safe_dump(shareable_values(run.recipe), sort_keys=False, allow_unicode=True),
        "versions": ", ".join(f"{library} {version}" for library, version in run.record.get("versions", {}).items()),
    }


def _loss_facts(last: dict[str, Any], remark: str) -> dict[str, str]:
    return {
        "loss": chart.number(last["loss"]) if "loss" in last else "-",
        "eval loss": chart.number(last["eval_loss"]) + remark if "eval_loss" in last else "-",
    }


def _reward_facts(last: dict[str, Any], remark: str) -> dict[str, str]:
    return {
        "reward": chart.number(last["reward"]),
        "eval reward": chart.number(last["eval_reward"]) + remark if "eval_reward" in last else "-",
        "idle groups": shown.written(last.get("idle_group_share")),
        "cut off": shown.written(last.get("cut_off_share")),
        "entropy": chart.number(last["entropy"]) if "entropy" in last else "-",
    }


def _episodes(run: StoredRun) -> dict[str, Any] | None:
    if not (found := read_episodes(run)):
        return None

    def asked(prompt: Prompt) -> tuple[str, str]:
        first = prompt.first
        return Path(first.get("where", "")).name, _shortened(shown.last_words(first.get("prompt", "")))

    def listed(prompts: list[Prompt]) -> dict[str, Any]:
        rows = [
            (*asked(x), x.completions, chart.number(x.mean), _written(x.best, "completion"))
            for x in prompts[:_PROMPTS_SHOWN]
        ]
        return {"count": len(prompts), "rows": rows}

    def episode(prompt: Prompt, line: dict[str, Any]) -> tuple[Any, ...]:
        reward = chart.number(line["reward"]) + ", cut off" * line["cut_off"]
        return line["step"], *asked(prompt), _written(line, "completion"), reward

    return {
        "prompts": found.prompts,
        "threshold": chart.number(found.threshold),
        "lists": {"Never solved": listed(found.never_solved), "Always solved": listed(found.always_solved)},
        "extremes": {
            "The best episodes": [episode(each, each.best) for each in found.best],
            "The worst episodes": [episode(each, each.worst) for each in found.worst],
        },
    }


def _evaluation(run: StoredRun, name: str, summary: dict[str, Any]) -> dict[str, Any]:
    titles = shown.titles(summary)
    labels = (summary.get("labels") or {}).get("tuned")
    worse = (summary["changes"] or {}).get("worse", []) if summary.get("against") else []
    count = _ANSWERS_SHOWN + min(len(worse), _WORSE_ROWS_SHOWN)
    answers = []
    lines = run.lines(f"{EVALUATIONS}/{name}{ANSWERS}")
    for verdict, line in shown.notable_answers(lines, count, worse_first=bool(worse)):
        texts: dict[str, Any] = {
            "prompt": _shortened(shown.last_words(line["prompt"])),
            "expected": _shortened(line["expected"] or ""),
        }
        for side, title in titles.items():
            texts[title] = _written(line[side] | {"answer": shown.answer_of(line[side])}, "answer")
        answers.append((verdict, _thumbnails(line), texts))
    return {
        "name": name,
        "heading": shown.heading(summary),
        "sides": list(titles.values()),
        "figures": shown.figure_rows(summary, with_intervals=True),
        "caveats": shown.caveats(summary),
        "verdicts": shown.verdicts(summary),
        "worse": [Path(where).name for where in worse],
        "labels": labels,
        "classes": shown.weakest_first(labels) if labels else [],
        "answers": answers,
    }


def _samples(run: StoredRun) -> list[tuple[int, list[str], str, Any, str]]:
    """Sampled completions from a few steps, the first and the last among them."""
    steps = sorted({line["step"] for line in run.lines("samples.jsonl")})
    taken = {steps[at * (len(steps) - 1) // (_SAMPLED_STEPS_SHOWN - 1)] for at in range(_SAMPLED_STEPS_SHOWN) if steps}
    rows = []
    for line in (line for line in run.lines("samples.jsonl") if line["step"] in taken):
        reward = "-" if line["reward"] is None else chart.number(line["reward"])
        prompt = _shortened(shown.last_words(line["prompt"]))
        rows.append((line["step"], _thumbnails(line), prompt, _written(line, "completion"), reward))
    return rows


def _thumbnails(line: dict[str, Any]) -> list[str]:
    """A reward may log a column of this name too, and nothing else may become an address."""
    listed = line.get("pictures")
    return [x for x in listed if str(x).startswith("data:image/jpeg;base64,")] if isinstance(listed, list) else []


def _written(line: dict[str, Any], key: str) -> str | list[tuple[str, str]]:
    """An answer's text, or every turn of an episode."""
    if isinstance(messages := line.get("messages"), list):
        return shown.episode_turns(messages)
    return _shortened(line[key])


def _differences(runs: list[StoredRun]) -> list[tuple[str, list[str]]]:
    recipes = [_dotted(shareable_values(run.recipe)) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    rows = [(key, [recipe.get(key, "-") for recipe in recipes]) for key in keys]
    return [(key, values) for key, values in rows if len(set(values)) > 1]


def _dotted(value: Any, key: str = "") -> dict[str, str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        children = (_dotted(entry, f"{key}.{name}" if key else name) for name, entry in value.items())
        return {name: text for child in children for name, text in child.items()}
    return {} if value is None else {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}


def _shortened(text: str) -> str:
    more = len(text) - _SHOWN_CHARACTERS
    return text if more <= 0 else f"{text[:_SHOWN_CHARACTERS]} [and {more:,} more characters]"
