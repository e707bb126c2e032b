"""What a command's MODEL names, as far as that is known without loading a library."""

import os
from pathlib import Path

from ft.engine.store.adapter import ADAPTER_CONFIG
from ft.engine.store.run import StoredRun
from ft.errors import UserError
from ft.recipes.paths import HUB_NAME
from ft.tools.trusting import trust_run

Named = StoredRun | str  # a run; or else a Hub name, or the absolute path of a model's or an adapter's folder


def open_run_or_model(
    name: str | os.PathLike[str], *, accept_changes: bool = False, trust: bool = False, checkpoint: int | None = None
) -> Named:
    """A run must have its model, unless a `checkpoint` of it is wanted."""
    path = Path(name).expanduser()
    if trust and (trusted := StoredRun.named(str(path.resolve()))):
        trust_run(trusted)
    is_folder = any((path / file).exists() for file in ("config.json", ADAPTER_CONFIG)) and not StoredRun.find(path)
    is_on_hub = isinstance(name, str) and "/" in name and HUB_NAME.fullmatch(name) and not path.parent.exists()
    if is_folder or is_on_hub:
        if checkpoint is not None:
            raise UserError("--checkpoint", f"{name} is not a run, so it has no checkpoints", "remove it")
        return str(path.resolve() if is_folder else name)
    run = StoredRun.open(path, accept_changes=accept_changes)
    if checkpoint is None:
        run.finished_model()
    return run


def short_name(model: Named) -> str:
    """A folder's own name, or a Hub name."""
    return model.name if isinstance(model, StoredRun) else Path(model).name if Path(model).is_absolute() else model
