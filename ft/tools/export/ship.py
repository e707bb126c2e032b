"""`ft export`: merge, compare, convert, describe, and only then put in place."""

from dataclasses import dataclass, replace
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.engine.model.origin import checked_spec, tuned_spec
from ft.engine.model.source import SourceModel
from ft.engine.store.run import StoredRun
from ft.engine.store.spec import ModelSpec
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.tools.export.card import Card
from ft.tools.export.gguf import added_opening, write_gguf
from ft.tools.export.merged import write_merged
from ft.tools.export.modelfile import modelfile
from ft.tools.export.smallest import TypeChooser
from ft.tools.export.target import Target
from ft.tools.export.verify import compare_logits
from ft.tools.llama_cpp import AUTO, PROJECTOR_PREFIX, LlamaCpp
from ft.tools.trained import Trained


@dataclass(frozen=True)
class Order:
    target: Target
    llama_cpp: LlamaCpp | None = None
    checkpoint: int | None = None
    dtype: str | None = None
    base: str | None = None
    compare: bool = True


@dataclass(frozen=True)
class Shipped:
    """`files` is from each file's name on the Hub to its place here. `facts` say what was made, by topic."""

    files: dict[str, Path]
    facts: dict[str, str]
    gguf: str | None


def export(run: StoredRun, order: Order, report: Report) -> Shipped:
    target, tools = order.target, order.llama_cpp
    with target.staging() as scratch:
        started = _started_model(run, order, report)
        if order.checkpoint is None:
            trained = Trained(tuned_spec(run, started, report), report, run)
        else:
            trained = Trained.at_checkpoint(run, started, order.checkpoint, scratch / "checkpoint", report)
        step = run.shipped_step if order.checkpoint is None else order.checkpoint
        chooser = TypeChooser(run, trained, tools, step) if tools and tools.kind == AUTO else None
        made, merged = scratch / "made", scratch / ("merged" if tools else "made")
        for folder in {made, merged}:
            folder.mkdir()
        run_dtype = run.record["plan"].get("dtype", {}).get("choice", "float32")
        is_quantized = trained.base.is_quantized or bool(trained.spec.weights.quantize)
        dtype = order.dtype or _fitting_dtype(trained, run_dtype, tools, is_quantized=is_quantized)
        write_merged(trained, dtype, run_dtype, merged)
        facts = {"weights": tools.kind if tools else dtype}
        if run.recipe.lora:
            facts["base"] = _base_used(trained, order, is_quantized=is_quantized)
        difference = compare_logits(trained, merged, dtype) if order.compare else None
        reference = "base plus adapter" if run.recipe.lora else "the run's model"
        when = "before conversion, " * bool(tools)
        facts["check"] = f"{when}logits differ from {reference} by {difference}" if difference else "not made"
        stops = _stops(trained) if trained.base.head.writes_text else []
        if tools and target.gguf:
            (scratch / "types").mkdir()
            write_gguf(trained, merged, tools, run.name, file := scratch / "types" / "f16.gguf")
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
        card = Card(run, trained, step, order.checkpoint is not None, facts)
        (made / target.card).write_text(card.text(target.gguf, target.modelfile), encoding="utf-8")
        names = target.put_in_place(made)
    files = {"README.md" if name == target.card else name: target.folder / name for name in names}
    ending = {"stops at": " ".join(stops) or "no token"} if trained.base.head.writes_text else {}
    return Shipped(files, facts | ending, target.gguf)


def _started_model(run: StoredRun, order: Order, report: Report) -> ModelSpec:
    """The model that the run trains, on the weights that it is to be merged into."""
    if not order.base:
        base = Path(run.spec.weights.name)
        is_gone = base.is_absolute() and not base.is_dir()  # a run that trained every weight exports without it
        return checked_spec(run, report, loads_base=not is_gone)
    if not run.spec.adapter:
        raise UserError("--base", "this run trained every weight, so there is nothing to merge", "remove it")
    try:
        name = load_recipe({"model": order.base, "data": str(run.path)}).model.name
    except UserError as error:
        raise UserError("--base", error.problems[0].cause, error.problems[0].fix) from None
    revision = run.spec.weights.revision if name == run.spec.weights.name else None
    return run.spec.with_weights(name=name, revision=revision, quantize=None)


def _fitting_dtype(trained: Trained, run_dtype: str, tools: LlamaCpp | None, *, is_quantized: bool) -> str:
    """No narrower than the run computed in, or than its base is stored in."""
    if tools:  # the weights are then rounded only once
        usual = "float32" if run_dtype == "float32" else "float16"
        return {"f32": "float32", "bf16": "bfloat16"}.get(tools.kind, usual)
    if is_quantized:
        return "float16" if run_dtype == "float16" else "bfloat16"
    config = SourceModel(trained.spec.weights).json("config.json")
    return "float32" if (config.get("dtype") or config.get("torch_dtype")) == "float32" else run_dtype


def _base_used(trained: Trained, order: Order, *, is_quantized: bool) -> str:
    bits = (trained.spec.weights.quantize or "quantized").replace("bit", "-bit")
    if is_quantized:
        return f"the {bits} base that the adapter was trained on, dequantized, and not the original weights"
    if stored := trained.base.dequantized_from:
        return f"the {stored['quant_method']} weights of {'`--base`' if order.base else 'the base'}, dequantized"
    return "the unquantized weights named by `--base`" if order.base else "the original weights"


def _stops(trained: Trained) -> list[str]:
    template = trained.template if trained.task.is_chat else None
    stops = trained.base.tokenizer.convert_ids_to_tokens(trained.task.stop_tokens)
    if template and template.closing and template.end_of_turn_id is None:
        stops.insert(0, ending := "".join(template.closing).strip())
        advice = f"Give it as a stop string, or train with {ending!r} under `model.add_tokens`."
        trained.report(Notice(f"Turns end in {ending!r}, which is not a token, so only Ollama stops there. {advice}"))
    return list(filter(None, stops))
