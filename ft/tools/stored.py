"""What a command's MODEL and `--data` name, as far as that is known without loading a library."""

from pathlib import Path

from ft.engine.store.adapter import ADAPTER_CONFIG
from ft.engine.store.run import StoredRun
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.paths import HUB_NAME
from ft.recipes.schema import Source, method_of


def open_run_or_model(name: str | Path, *, accept_changes: bool = False, needs_model: bool = True) -> StoredRun | str:
    """A run; or else a Hub name, or the absolute path of a model's or an adapter's folder."""
    path = Path(name).expanduser()
    is_model = any((path / file).exists() for file in ("config.json", ADAPTER_CONFIG))
    if is_model and not StoredRun.find(path):
        return str(path.resolve())
    if isinstance(name, str) and "/" in name and HUB_NAME.fullmatch(name) and not path.parent.exists():
        return name
    run = StoredRun.open(path, accept_changes=accept_changes)
    if needs_model:
        run.finished_model()
    return run


def refuse_reward_model(run: StoredRun, what: str) -> None:
    if not method_of(run.recipe).writes_text:
        fix = "`ft predict` scores rows with it, and `ft export --format merged` writes it for transformers"
        raise UserError(str(run.path), f"this is a reward model, which writes no text, so {what} cannot take it", fix)


def given_source(data: str) -> Source:
    """What `--data` names."""
    try:
        return load_recipe({"model": "any/model", "data": data}).data.train[0]
    except UserError as error:
        raise UserError("--data", error.problems[0].cause, error.problems[0].fix) from None
