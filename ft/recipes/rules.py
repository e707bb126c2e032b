"""Rules that span keys."""

from typing import Any

from ft.errors import quoted
from ft.recipes.draft import Draft
from ft.recipes.methods import ANSWERS, METHODS, MethodBlocks
from ft.recipes.patterns import pattern_problem
from ft.recipes.schema import Recipe, Trl
from ft.recipes.shape import Key, dotted
from ft.recipes.split import Split
from ft.recipes.units import duration_in_seconds, size_in_bytes

OPEN_POINTS = "FILL_IN"
METHOD_BLOCKS = tuple(MethodBlocks.model_fields)
_DPO_LOSSES_THAT_READ = {"label_smoothing": ("robust", "udpo", "exo_pair"), "discopop_tau": ("discopop",)}


def spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def refuse_open_points(draft: Draft) -> None:
    """`ft init` lists under this key what it could not decide or translate. It is no key of the schema."""
    points = draft.values.pop(OPEN_POINTS, None) or []
    for index, point in enumerate(points if isinstance(points, list) else [points]):
        fix = "change the recipe or accept this, and delete the line"
        draft.refuse((OPEN_POINTS,), str(point), fix, draft.origin((OPEN_POINTS, index)))


def refuse_idle_keys(draft: Draft) -> None:
    """Refuse keys that would do nothing, and take them out so that the schema does not complain of them too."""
    method = draft.get("method") or Recipe.model_fields["method"].default
    for name in METHOD_BLOCKS:
        if name in draft.values and name != method and method in tuple(METHODS):
            del draft.values[name]
            fix = f"remove the block, or set `method: {name}`"
            draft.refuse((name,), f"this block would have no effect under `method: {method}`", fix)
    for block, name, lacking in _idle_method_keys(draft):
        del draft.values[block][name]
        draft.refuse((block, name), f"this would have no effect without {lacking}", "remove it")
    for name in list(trl) if isinstance(trl := draft.get("trl"), dict) else []:
        if name in Trl.model_fields and (needed := _trl_key_needs(name, draft)):
            del trl[name]
            draft.refuse(("trl", name), f"this would have no effect without {needed}", "remove it")


def _idle_method_keys(draft: Draft) -> list[tuple[str, str, str]]:
    """A stored recipe spells out every default, so only other values count."""
    keys = []
    if not (draft.get("grpo", "tools") or draft.get("grpo", "environment")):
        keys += [("grpo", name, "`grpo.tools` or `grpo.environment`") for name in ("max_turns", "max_reply_tokens")]
    if not draft.get("distill", "on_policy"):
        keys.append(("distill", "max_new_tokens", "`distill.on_policy: true`"))
    defaults = MethodBlocks().model_dump()
    return [key for key in keys if draft.get(*key[:2]) not in (None, defaults[key[0]][key[1]])]


def _trl_key_needs(name: str, draft: Draft) -> str | None:
    if name.startswith("adam_"):
        return "an AdamW optimizer" if draft.get("train", "optimizer") in ("polora", "adafactor", "sgd") else None
    if losses := _DPO_LOSSES_THAT_READ.get(name):
        return None if draft.get("dpo", "loss") in losses else f"`dpo.loss: {losses[0]}`"
    if draft.get("method") != "grpo":
        return "`method: grpo`"
    return "`trl.use_vllm: true`" if name.startswith("vllm_") and not draft.get("trl", "use_vllm") else None


def refuse_bad_amounts(draft: Draft) -> None:
    limit, interval = draft.get("engine", "memory_limit"), draft.get("train", "save_every")
    if isinstance(limit, str | int) and limit and limit != "auto" and not size_in_bytes(limit):
        draft.refuse(("engine", "memory_limit"), f"{quoted(limit)} is not a size", "give one such as `6GB`, or `auto`")
    if isinstance(interval, str) and interval and not duration_in_seconds(interval):
        fix = "give a number of steps, or a duration such as `30s`, `10m` or `2h`"
        draft.refuse(("train", "save_every"), f"{quoted(interval)} is not a duration", fix)
    if isinstance(timeout := draft.get("grpo", "timeout"), str) and timeout and not duration_in_seconds(timeout):
        draft.refuse(("grpo", "timeout"), f"{quoted(timeout)} is not a duration", "give one such as `30s` or `5m`")


def refuse_bad_floor(draft: Draft, recipe: Recipe) -> None:
    floor, key = recipe.train.min_learning_rate, ("train", "min_learning_rate")
    if floor and recipe.train.scheduler == "constant":
        draft.refuse(key, "this would have no effect under `scheduler: constant`", "remove one of them")
    elif (peak := recipe.train.learning_rate) is not None and floor > peak:
        draft.refuse(key, f"this is above the learning rate, {peak:g}", "lower it: it is a rate, not a share")


def refuse_conflicts(draft: Draft) -> None:
    if draft.get("lora") is False and draft.get("model", "quantize"):
        fix = "remove `model.quantize`, or remove `lora: false`"
        draft.refuse(("model", "quantize"), "quantized weights are frozen, so `lora: false` cannot train them", fix)
    if draft.get("train", "eval_every") not in (None, "auto") and not draft.get("data", "eval"):
        draft.refuse(("train", "eval_every"), "there is no data to evaluate on", "set `data.eval`, for example to 0.05")
    train = draft.get("train")
    has_evaluations = draft.get("data", "eval") and isinstance(train, dict) and train.get("eval_every", "auto")
    for name, is_set in (("ship", draft.get("train", "ship") == "best"), ("patience", draft.get("train", "patience"))):
        if is_set and not has_evaluations:
            draft.refuse(
                ("train", name),
                "this needs evaluations to compare",
                "set `data.eval`, and `train.eval_every` if it is null",
            )
    if draft.get("engine", "packing") == "padded":
        fix = "set it or `engine.packing` to `auto`"
        if draft.get("engine", "share_prefixes") is True:
            draft.refuse(("engine", "share_prefixes"), "`padded` rows cannot share a prefix", fix)
        if (backend := draft.get("engine", "attention")) in (
            "triton",
            "flash4",
            "flash3",
            "flash",
            "varlen",
            "xformers",
        ):
            draft.refuse(("engine", "attention"), f"`{backend}` needs flat rows, not `padded` ones", fix)
    if draft.get("dpo", "loss") == "exo_pair" and not draft.get("trl", "label_smoothing"):
        draft.refuse(("dpo", "loss"), "`exo_pair` needs smoothed labels", "add `trl: {label_smoothing: 0.001}`")
    if draft.get("trl", "use_vllm") and draft.get("grpo", "top_p") not in (None, 1):
        cause = "ft cannot learn from vLLM which tokens were kept"
        draft.refuse(("grpo", "top_p"), cause, "remove it or `trl.use_vllm`")
    if isinstance(choices := draft.get("data", "choices"), list):
        labels = [str(choice).strip() for choice in choices]
        if len(set(labels) - {""}) < len(labels):
            draft.refuse(("data", "choices"), "an answer is blank, or is listed twice", "list each answer once")
    _refuse_method_conflicts(draft)
    _refuse_bad_selection(draft)
    _refuse_schema_conflicts(draft)
    _refuse_bad_lists_of_columns(draft, ("data", "columns"), draft.get("data", "columns"))
    for part in ("train", "eval"):
        sources = draft.get("data", part)
        for index, source in enumerate(sources if isinstance(sources, list) else [sources]):
            if isinstance(source, dict):
                _refuse_source_conflicts(draft, ("data", part, index), source)


def _refuse_bad_selection(draft: Draft) -> None:
    for name, instead in (("only_layers", "lora.layers"), ("only_modules", "lora.targets")):
        if draft.get("train", name) not in (None, []) and draft.get("lora") is not False:
            draft.refuse(("train", name), "this needs `lora: false`", f"add that, or use `{instead}`")
    for key in (("lora", "targets"), ("lora", "exclude"), ("train", "only_modules")):
        names = draft.get(*key)
        for name in names if isinstance(names, list) else [names]:
            if isinstance(name, str) and (problem := pattern_problem(name)):
                cause = f"{quoted(name)} is neither a name nor a regular expression ({problem})"
                draft.refuse(key, cause, "write it like `q_proj` or `'.*_proj'`")


def _refuse_schema_conflicts(draft: Draft) -> None:
    key = ("data", "schema")
    if not isinstance(draft.get(*key), str) or draft.get(*key) in ("auto", "off"):
        return
    if isinstance(draft.get("data", "choices"), list):
        draft.refuse(key, "an answer is either one of `data.choices`, or JSON", "remove one")
    if (method := METHODS.get(str(draft.get("method")))) and not method.writes_text:
        draft.refuse(key, "this method's model writes no answer", "remove it")
    if draft.get("grpo", "tools") or draft.get("grpo", "environment"):
        draft.refuse(key, "a schema would forbid the calls of tools", "remove it, or the tools")
    if draft.get("trl", "use_vllm"):
        draft.refuse(key, "ft cannot learn from vLLM which tokens were allowed", "remove it or `trl.use_vllm`")


def _refuse_bad_lists_of_columns(draft: Draft, at: Key, columns: Any) -> None:
    for role, names in columns.items() if isinstance(columns, dict) else ():
        if isinstance(names, list) and role != "completion":
            draft.refuse((*at, role), "only `completion` can be a list", 'join the columns like "{first} {second}"')
        elif isinstance(names, list) and len(set(map(str, names))) < len(names):
            draft.refuse((*at, role), "a column is listed twice", "list each once")


def _refuse_source_conflicts(draft: Draft, at: Key, source: dict[str, Any]) -> None:
    _refuse_bad_lists_of_columns(draft, (*at, "columns"), source.get("columns"))
    is_held_out = at[1] == "eval"
    if is_held_out and source.get("weight", 1) != 1:
        draft.refuse((*at, "weight"), "an evaluation takes each row once", f"remove `{dotted((*at, 'weight'))}`")
    if not source.get("stream"):
        return
    split = Split.parse(str(source.get("split") or ""))
    if not split or split.needs_count:
        fix = "name one split, and count its rows from the start, as in `train[1000:]`"
        draft.refuse((*at, "split"), "a stream's length is not known", fix)
    has_end = source.get("max_rows") or draft.get("data", "max_rows") or (split and split.stop)
    if not has_end and (is_held_out or not draft.get("train", "max_steps")):
        fix = "set `max_rows`" + " or `train.max_steps`" * (not is_held_out)
        draft.refuse((*at, "stream"), "nothing says how many rows to read", fix)


def _refuse_method_conflicts(draft: Draft) -> None:
    if not (method := METHODS.get(str(draft.get("method")))):
        return
    method = method.on_policy if draft.get("distill", "on_policy") is True else method
    if method.rows is not ANSWERS and draft.get("data", "train_on") in ("with_history", "all"):
        draft.refuse(("data", "train_on"), "only a method that imitates answers can learn the prompt too", "remove it")
    if not method.writes_text and isinstance(draft.get("data", "choices"), list):
        draft.refuse(("data", "choices"), "this method's model writes no answer", "remove it")
    if not method.writes_text and draft.get("train", "retain"):
        draft.refuse(("train", "retain"), "this method's model writes no text to keep", "remove it")
    if method.has_teacher and draft.get("distill", "teacher") is None:
        draft.refuse(("distill", "teacher"), "this key is missing", "add `distill: {teacher: MODEL_OR_RUN}`")
    if not method.writes_text and draft.get("data", "overflow") in ("truncate", "balance"):
        draft.refuse(
            ("data", "overflow"), "a score is read at the end of a row, which this would cut off", "use `drop`"
        )
    if draft.get("grpo", "tools") or draft.get("grpo", "environment"):
        if draft.get("trl", "use_vllm"):
            draft.refuse(("trl", "use_vllm"), "episodes with tools need ft's own sampler", "remove it")
        if draft.get("data", "chat") is False:
            draft.refuse(("data", "chat"), "tools are offered through the chat template", "remove it")
