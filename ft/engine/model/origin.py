"""From the name of a run, a sweep, an adapter or a model to the weights that it stands for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.model.lineage import Lineage
from ft.engine.store.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config
from ft.engine.store.checksums import damage, listed_files, remembered_checksum
from ft.engine.store.folder import RunFolder
from ft.engine.store.run import StoredRun
from ft.engine.store.schema_files import with_exported_schema
from ft.engine.store.spec import ModelSpec
from ft.engine.store.sweep import best_trial_or_same
from ft.errors import UserError
from ft.recipes.schema import Lora, Model, Recipe


def find_model(name: str, report: Report, *, accept_changes: bool = False) -> ModelSpec:
    """A model to ask. `name` is a Hub name, or the absolute path of a run, a sweep, an adapter or a model."""
    is_folder = Path(name).is_absolute()
    if is_folder and (run := StoredRun.find(Path(name), accept_changes=accept_changes)):
        return tuned_spec(run, checked_spec(run, report), report)
    model, lora = _resolved(Model(name=name), Lora(), report, accept_changes)
    spec = ModelSpec(model, lora if lora and lora.start_from else None)
    if is_folder and (run := StoredRun.that_made(Path(name))):  # a checkpoint
        own = run.spec.after_training(run.folder.model) if run.folder.model.is_dir() else run.spec
        return replace(own, adapter=spec.adapter).with_weights(name=model.name, revision=model.revision)
    return replace(spec, task=with_exported_schema(spec.task, Path(name))) if is_folder else spec


def checked_spec(run: StoredRun, report: Report, *, loads_base: bool = False, loads_adapter: bool = False) -> ModelSpec:
    """The model that a run trains, once what it stands on has been held against its record.

    A change is refused if the caller loads that part, as it always does the base of an adapter.
    """
    spec = run.spec
    lineage = Lineage(run.path, run.record, run.accept_changes, report)
    weights = lineage.checked_base(spec.weights, is_needed=loads_base or bool(spec.adapter))
    if spec.saved_adapter:
        lineage.check("adapter", str(spec.saved_adapter), is_needed=loads_adapter)
    return replace(spec, weights=weights)


def tuned_spec(run: StoredRun, started: ModelSpec, report: Report) -> ModelSpec:
    """The model in a run's `model/`, once that has been verified. `started` is the model that the run trains."""
    folder = run.finished_model()
    _check_files(folder, run.accept_changes, report)
    if not run.is_finished:
        report(Notice(f"This run is {run.record['status']}, so the model is the one from when it last finished."))
    return started.after_training(folder)


def resolve_origin(recipe: Recipe, report: Report, *, accept_changes: bool = False) -> Recipe:
    """The same job with `model.name` a plain model, `lora.start_from` an adapter folder, and its settings filled in."""
    if recipe.model.trust_remote_code:
        starts = filter(None, [recipe.model.name, recipe.lora.start_from if recipe.lora else None])
        for run in filter(None, map(StoredRun.named, starts)):
            run.trust.require("model")
    model, lora = _resolved(recipe.model, recipe.lora or None, report, accept_changes)
    output = RunFolder(Path(str(recipe.output)))
    for key, path in (("model.name", model.name), ("lora.start_from", lora and lora.start_from)):
        if path and (Path(path) == output.model or Path(path).parent == output.checkpoints.path):
            raise UserError(key, "the run would replace the model that it starts from", "choose another `output`")
    return recipe.model_copy(update={"model": model} | ({"lora": lora} if lora and lora.start_from else {}))


def _resolved(model: Model, lora: Lora | None, report: Report, accept_changes: bool) -> tuple[Model, Lora | None]:
    is_its_base = False
    if Path(model.name).is_absolute():
        folder = _model_folder(Path(model.name), "model.name")
        run = StoredRun.read(RunFolder(best_trial_or_same(Path(model.name))))
        update: dict[str, Any] = {"name": str(folder)}
        if (folder / ADAPTER_CONFIG).exists():
            if not lora or lora.start_from:
                fix = "remove `lora.start_from`" if lora else "remove `lora: false`"
                raise UserError("model.name", f"{model.name} is a LoRA adapter, so training continues it", fix)
            update = _base_of(folder)
            lora = lora.model_copy(update={"start_from": str(folder)})
            is_its_base = True
        else:
            _check_files(folder, accept_changes, report)
        for key in ("template_args", "quantize") if is_its_base else ("template_args",):
            if run and not getattr(model, key) and (inherited := getattr(run.recipe.model, key)):
                update[key] = inherited
        model = model.model_copy(update=update)
    if lora and lora.start_from:
        folder = _model_folder(Path(lora.start_from), "lora.start_from")
        _check_files(folder, accept_changes, report)
        lora = _with_adapter_settings(lora, folder)
        if run := StoredRun.that_made(folder):
            was_its_base = run.record["origin"]["base"]["name"] == model.name
            if is_its_base or (was_its_base and not model.revision):  # else the user has chosen another
                model = Lineage(run.path, run.record, accept_changes, report).checked_base(model)
    return model, lora


def _base_of(adapter: Path) -> dict[str, Any]:
    config = adapter_config(adapter)
    if not config.get("base_model_name_or_path"):
        fix = "name the base as `model`, and the adapter as `lora.start_from`"
        raise UserError(str(adapter / ADAPTER_CONFIG), "the adapter does not name its base model", fix)
    return {"name": config["base_model_name_or_path"], "revision": config.get("revision")}


def _check_files(folder: Path, accept_changes: bool, report: Report) -> None:
    """Holds a folder that ft wrote against its checksums. People do edit configs, so an edit is only reported."""
    run = StoredRun.that_made(folder)
    if not (run and run.record["has_checksums"] and (problem := damage(folder, measure=remembered_checksum))):
        return
    if not accept_changes and (serious := _serious_damage(folder)):
        fix = "run its recipe again, which restores it from a checkpoint; or add `--accept-changes` to use it as it is"
        raise UserError(str(folder), f"this is not as the run left it: {serious}", fix)
    report(Notice(f"Warning: {folder} is not as the run left it: {problem}."))


def _serious_damage(folder: Path) -> str | None:
    """Any change to the weights, or to a file that is not text, as one with a block of zeros is not."""
    others = [folder / name for name in listed_files(folder) or () if not name.endswith(".safetensors")]
    endings = [".safetensors", *(file.name for file in others if file.is_file() and b"\0" in file.read_bytes())]
    return next(filter(None, (damage(folder, ending, remembered_checksum) for ending in endings)), None)


def _model_folder(path: Path, key: str) -> Path:
    run = RunFolder(path := best_trial_or_same(path))
    run.refuse_lost_record()
    if (record := run.record()) is None:
        return path
    if not run.model.is_dir():
        raise UserError(key, f"the run in {path} has no model, because it is {record['status']}", "finish it first")
    return run.model


def _with_adapter_settings(lora: Lora, folder: Path) -> Lora:
    config = adapter_config(folder)
    if config.get("peft_type") != "LORA":
        raise UserError("lora.start_from", f"{folder} holds a {config.get('peft_type')} adapter", "give a LoRA adapter")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError("lora.start_from", f"{folder} has no {ADAPTER_WEIGHTS}", "save the adapter again with PEFT")
    targets = config.get("target_modules") or "all-linear"
    own = {
        "r": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "targets": targets if targets == "all-linear" else sorted([targets] if isinstance(targets, str) else targets),
        "exclude": [],
        "experts": True,
        "layers": None,
        "dora": bool(config.get("use_dora")),
        "rslora": bool(config.get("use_rslora")),
        "modules_to_save": config.get("modules_to_save") or [],
        "train_tokens": "auto",
    }
    return lora.model_copy(update={**own, "start_from": str(folder)})
