"""`ft export`: merge, compare, convert, describe, and only then put in place."""

from dataclasses import dataclass, replace
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.engine.model.origin import checked_spec, find_model
from ft.engine.model.source import SourceModel
from ft.engine.store.folder import PROMPTS
from ft.engine.store.spec import ModelSpec
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.tools.export.card import Card
from ft.tools.export.gguf import added_opening, write_gguf
from ft.tools.export.merged import write_merged
from ft.tools.export.modelfile import modelfile
from ft.tools.export.order import Order
from ft.tools.export.smallest import TypeChooser
from ft.tools.export.verify import compare_logits
from ft.tools.llama_cpp import AUTO, PROJECTOR_PREFIX, LlamaCpp
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Shipped:
    """`files` is from each file's name on the Hub to its place here. `facts` say what was made, by topic."""

    files: dict[str, Path]
    facts: dict[str, str]
    gguf: str | None
    has_projector: bool


def export(order: Order, report: Report) -> Shipped:
    target = order.target
    tools = order.llama_cpp
    options = order.options
    with target.staging() as scratch:
        trained = _open(order, scratch / "checkpoint", report)
        if tools:
            trained.require_text("`--format gguf`")
        run = trained.run
        step = (run.shipped_step if run else 0) if options.checkpoint is None else options.checkpoint
        chooser = TypeChooser(trained, tools, step) if tools and tools.kind == AUTO else None
        made, merged = scratch / "made", scratch / ("merged" if tools else "made")
        for folder in {made, merged}:
            folder.mkdir()
        run_dtype = _computed_in(trained)
        is_quantized = trained.base.is_quantized or bool(trained.spec.weights.quantize)
        dtype = options.dtype or _fitting_dtype(trained, run_dtype, tools, is_quantized=is_quantized)
        write_merged(trained, dtype, run_dtype, merged)
        facts = {"weights": tools.kind if tools else dtype}
        if trained.spec.adapter:
            facts["base"] = _base_used(trained, order, is_quantized=is_quantized)
        difference = compare_logits(trained, merged, dtype) if options.check else None
        reference = "base plus adapter" if trained.spec.adapter else "the model"
        when = "before conversion, " * bool(tools)
        facts["check"] = f"{when}logits differ from {reference} by {difference}" if difference else "not made"
        stops = _stops(trained) if trained.base.head.writes_text else []
        if tools and target.gguf:
            (scratch / "types").mkdir()
            write_gguf(trained, merged, tools, order.name, file := scratch / "types" / "f16.gguf")
            name = target.gguf
            if chooser:
                facts["weights"], file, facts["chosen as"] = chooser.choose(file)
                name = name if target.is_file else name.replace(f"-{AUTO}.gguf", f"-{facts['weights']}.gguf")
            target = replace(target, gguf=name)
            file.replace(made / name)
            projector = target.projector if trained.spec.media else None
            if projector:
                file.with_name(PROJECTOR_PREFIX + file.name).replace(made / projector)
            opening = added_opening(trained, is_chat=trained.task.is_chat)
            text = modelfile(name, trained.template, trained.task, opening, stops, report, projector)
            (made / target.modelfile).write_text(text, encoding="utf-8", newline="\n")
        card = Card(order.name, trained, step, options.checkpoint is not None, facts)
        (made / target.card).write_text(card.text(target.gguf, target.modelfile), encoding="utf-8")
        if not tools and (run or len(trained.prompts.trained)):  # for the runs and scores that stand on the export
            trained.prompts.write(made)
        names = [name for name in target.put_in_place(made) if name != PROMPTS]  # which is private, and not pushed
    files = {"README.md" if name == target.card else name: target.folder / name for name in names}
    ending = {"stops at": " ".join(stops) or "no token"} if trained.base.head.writes_text else {}
    return Shipped(files, facts | ending, target.gguf, bool(trained.spec.media))


def _open(order: Order, scratch: Path, report: Report) -> Trained:
    model = order.model
    base = order.options.base
    if isinstance(model, str):
        spec = find_model(model, report)
        return Trained(_on_base(spec, base) if base else spec, report)
    started = _on_base(model.spec, base) if base else checked_spec(model, report, loads_base=True)
    return Trained.at(model, started, order.options.checkpoint, scratch, report)


def _on_base(spec: ModelSpec, base: str | Path) -> ModelSpec:
    """The same adapter on the weights that `--base` names, unquantized."""
    if not spec.adapter:
        raise UserError("--base", "this model has no adapter, so there is nothing to merge", "remove it")
    try:
        name = load_recipe({"model": base, "data": "."}).model.name
    except UserError as error:
        raise UserError("--base", error.problems[0].cause, error.problems[0].fix) from None
    revision = spec.weights.revision if name == spec.weights.name else None
    return spec.with_weights(name=name, revision=revision, quantize=None)


def _computed_in(trained: Trained) -> str:
    """The run's dtype. Any other model has that of its files."""
    if trained.run:
        return trained.run.record["plan"].get("dtype", {}).get("choice", "float32")
    return str(trained.base.config.dtype or "float32").removeprefix("torch.")


def _fitting_dtype(trained: Trained, run_dtype: str, tools: LlamaCpp | None, *, is_quantized: bool) -> str:
    """No narrower than the run computed in, or than its base is stored in."""
    if tools:  # the weights are then rounded only once
        usual = "float32" if run_dtype == "float32" else "float16"
        return {"f32": "float32", "bf16": "bfloat16"}.get(tools.kind, usual)
    if is_quantized:
        return "float16" if run_dtype == "float16" else "bfloat16"
    return "float32" if SourceModel(trained.spec.weights).is_float32 else run_dtype


def _base_used(trained: Trained, order: Order, *, is_quantized: bool) -> str:
    bits = (trained.spec.weights.quantize or "quantized").replace("bit", "-bit")
    if is_quantized:
        return f"the {bits} base that the adapter was trained on, dequantized, and not the original weights"
    if stored := trained.base.dequantized_from:
        return (
            f"the {stored['quant_method']} weights of {'`--base`' if order.options.base else 'the base'}, dequantized"
        )
    return "the unquantized weights named by `--base`" if order.options.base else "the original weights"


def _stops(trained: Trained) -> list[str]:
    template = trained.template if trained.task.is_chat else None
    stops = trained.base.tokenizer.convert_ids_to_tokens(trained.task.stop_tokens)
    if template and template.closing and template.end_of_turn_id is None:
        stops.insert(0, ending := "".join(template.closing).strip())
        advice = f"Give it as a stop string, or train with {ending!r} under `model.add_tokens`."
        trained.report(Notice(f"Turns end in {ending!r}, which is not a token, so only Ollama stops there. {advice}"))
    return list(filter(None, stops))
