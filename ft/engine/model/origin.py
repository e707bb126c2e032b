"""Follows a recipe's run folders and adapters back to the model that they start from."""

import json
from pathlib import Path
from typing import Any

import yaml

from ft.engine.core.events import Notice, Report
from ft.engine.model.lineage import Lineage
from ft.engine.store.checksums import CHECKSUMS, damage, remembered_checksum
from ft.engine.store.folder import RunFolder
from ft.engine.store.sweep import best_trial_or_same
from ft.errors import UserError, brief
from ft.recipes.schema import Lora, Recipe

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def resolve_origin(recipe: Recipe, report: Report, *, accept_changes: bool = False) -> Recipe:
    """The same job with `model.name` a plain model, `lora.start_from` an adapter folder, and its settings filled in."""
    model, lora, is_its_base = recipe.model, recipe.lora, False
    if Path(model.name).is_absolute():
        run, folder = RunFolder(best_trial_or_same(Path(model.name))), _model_folder(Path(model.name), "model.name")
        inherited = stored_block(run, "model") if run.record() else {}
        update: dict[str, Any] = {"template_args": model.template_args or inherited.get("template_args", {})}
        if (folder / ADAPTER_CONFIG).exists():
            if lora is False or lora.start_from:
                fix = "remove `lora: false`" if lora is False else "remove `lora.start_from`"
                raise UserError("model.name", f"{model.name} is a LoRA adapter, so training continues it", fix)
            adapter = adapter_config(folder)
            update |= {"name": adapter.get("base_model_name_or_path"), "revision": adapter.get("revision")}
            update["quantize"] = model.quantize or inherited.get("quantize")
            if not update["name"]:
                fix = "name the base as `model`, and the adapter as `lora.start_from`"
                raise UserError(str(folder / ADAPTER_CONFIG), "the adapter does not name its base model", fix)
            lora, is_its_base = lora.model_copy(update={"start_from": str(folder)}), True
        else:
            update["name"] = str(folder)
            _check_files(folder, accept_changes, report)
        model = model.model_copy(update=update)
    if lora and lora.start_from:
        _check_files(folder := _model_folder(Path(lora.start_from), "lora.start_from"), accept_changes, report)
        lora = _with_adapter_settings(lora, folder, report)
        if made_by := _run_that_made(folder):
            lineage = Lineage(made_by.path, record := made_by.record() or {}, accept_changes, report)
            was_its_base = record.get("origin", {}).get("base", {}).get("name") == model.name
            if is_its_base or (was_its_base and not model.revision):  # else the user has chosen another
                model = lineage.checked_base(model)
    for key, path in (("model.name", model.name), ("lora.start_from", lora and lora.start_from)):
        output = RunFolder(Path(str(recipe.output)))
        if path and (Path(path) == output.model or Path(path).parent == output.checkpoints.path):
            raise UserError(key, "the run would replace the model that it starts from", "choose another `output`")
    return recipe.model_copy(update={"model": model, "lora": lora})


def adapter_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        fix = "give a folder that PEFT or ft saved an adapter in; a fully trained model goes under `model`"
        raise UserError(str(folder), f"there is no readable {ADAPTER_CONFIG} here ({brief(error)})", fix) from None


def _check_files(folder: Path, accept_changes: bool, report: Report) -> None:
    """Holds a folder that ft wrote against its checksums. People do edit configs, so only the weights are refused."""
    if not (_run_that_made(folder) and (folder / CHECKSUMS).exists()):
        return
    if not (problem := damage(folder, measure=remembered_checksum)):
        return
    if not accept_changes and (in_weights := damage(folder, ".safetensors", remembered_checksum)):
        fix = "run its recipe again, which restores it from a checkpoint; or add `--accept-changes` to use it as it is"
        raise UserError(str(folder), f"this is not as its run left it: {in_weights}", fix)
    report(Notice(f"Warning: {folder} is not as its run left it: {problem}."))


def _run_that_made(folder: Path) -> RunFolder | None:
    run = RunFolder(folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent)
    return run if (folder == run.model or folder.parent == run.checkpoints.path) and run.record() else None


def _model_folder(path: Path, key: str) -> Path:
    run = RunFolder(path := best_trial_or_same(path))
    run.refuse_lost_record()
    if (record := run.record()) is None:
        return path
    if not run.model.is_dir():
        raise UserError(key, f"the run in {path} has no model, because it is {record['status']}", "finish it first")
    return run.model


def stored_block(run: RunFolder, name: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((run.path / "recipe.yaml").read_text(encoding="utf-8"))[name])
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        fix = f"name {run.model} instead"
        raise UserError(str(run.path), f"this run's recipe.yaml cannot be read ({brief(error)})", fix) from None


def _with_adapter_settings(lora: Lora, folder: Path, report: Report) -> Lora:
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
        "dora": bool(config.get("use_dora")),
        "rslora": bool(config.get("use_rslora")),
        "modules_to_save": config.get("modules_to_save") or [],
        "train_tokens": "auto",
    }
    for key, value in own.items():
        if getattr(lora, key) not in (value, Lora.model_fields[key].default):
            report(Notice(f"`lora.{key}` is not used: the adapter in `lora.start_from` has its own."))
    return lora.model_copy(update={**own, "start_from": str(folder)})
