"""`ft export`: merge, compare, convert, describe, and only then put in place."""

from dataclasses import dataclass, replace
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.engine.model.origin import checked_spec, find_model
from ft.engine.model.published import format_name
from ft.engine.store.folder import PROMPTS
from ft.engine.store.schema_files import write_schema, write_spelling
from ft.engine.store.spec import ModelSpec
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.tools.export.card import Card
from ft.tools.export.gguf import added_opening, write_gguf
from ft.tools.export.merged import write_merged
from ft.tools.export.modelfile import modelfile
from ft.tools.export.order import Order
from ft.tools.export.precision import Precision
from ft.tools.export.smallest import TypeChooser
from ft.tools.export.verdict import Verdict
from ft.tools.export.verify import check_export
from ft.tools.llama_cpp import AUTO, PROJECTOR_PREFIX, UNQUANTIZED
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
        precision = Precision.of(trained, options.dtype, tools)
        write_merged(trained, precision, merged)
        facts = {"weights": tools.kind if tools else precision.written}
        if trained.spec.adapter:
            facts["base"] = _base_used(trained, order)
        check = check_export(trained, merged, precision) if options.check else None
        verdict = check and Verdict(order, trained, check)
        facts |= verdict.of_merged(precision.written) if verdict else {"check": "not made"}
        stops = _stops(trained) if trained.base.head.writes_text else []
        if tools and target.gguf:
            (scratch / "types").mkdir()
            write_gguf(trained, merged, tools, order.name, file := scratch / "types" / "f16.gguf")
            name = target.gguf
            if chooser:
                facts["weights"], file, facts["chosen as"] = chooser.choose(file)
                name = name if target.is_file else name.replace(f"-{AUTO}.gguf", f"-{facts['weights']}.gguf")
            if verdict and facts["weights"] not in UNQUANTIZED:
                facts |= verdict.of_quantized(file, facts["weights"], tools.server)
            target = replace(target, gguf=name)
            file.replace(made / name)
            projector = target.projector if trained.spec.media else None
            if projector:
                file.with_name(PROJECTOR_PREFIX + file.name).replace(made / projector)
            opening = added_opening(trained, is_chat=trained.task.is_chat)
            text = modelfile(name, trained.template, trained.task, opening, stops, report, projector)
            (made / target.modelfile).write_text(text, encoding="utf-8", newline="\n")
        if trained.task.schema is not None:
            write_schema(trained.task, made / target.schema)
            facts["schema"] = f"{target.schema}; {target.card} says how llama.cpp, Ollama and vLLM take it"
            if not tools:
                write_spelling(trained.task, made)
        card = Card(order.name, trained, step, options.checkpoint is not None, facts)
        (made / target.card).write_text(card.text(target.gguf, target.modelfile, target.schema), encoding="utf-8")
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
    is_there = Path(model.spec.weights.name).is_dir()  # a run that trained every weight can do without its base
    started = _on_base(model.spec, base) if base else checked_spec(model, report, loads_base=is_there)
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


def _base_used(trained: Trained, order: Order) -> str:
    bits = (trained.spec.weights.quantize or "quantized").replace("bit", "-bit")
    if trained.base.is_quantized or trained.spec.weights.quantize:
        return f"the {bits} base that the adapter was trained on, dequantized, and not the original weights"
    if stored := trained.base.published:
        return f"the {format_name(stored)} weights of {'`--base`' if order.options.base else 'the base'}, dequantized"
    return "the unquantized weights named by `--base`" if order.options.base else "the original weights"


def _stops(trained: Trained) -> list[str]:
    template = trained.template if trained.task.is_chat else None
    stops = trained.base.tokenizer.convert_ids_to_tokens(trained.task.stop_tokens)
    if template and template.closing and template.end_of_turn_id is None:
        stops.insert(0, ending := "".join(template.closing).strip())
        advice = f"Give it as a stop string, or train with {ending!r} under `model.add_tokens`."
        trained.report(Notice(f"Turns end in {ending!r}, which is not a token, so only Ollama stops there. {advice}"))
    return list(filter(None, stops))
