"""Which runs may run their code and reach their addresses. That is kept under the user's home, never in a run."""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ft.engine.store.cache import digest
from ft.engine.store.checksums import checksum
from ft.engine.store.identity import arguments_digest
from ft.errors import UserError, hide_secrets
from ft.recipes.load import recipe_values
from ft.recipes.schema import Recipe
from ft.recipes.secrets import without_secrets

Part = Literal["model", "template", "tools", "rewards", "training"]
_NAMING_CODE = ("*.py", "*config.json")  # in a model's folder


@dataclass(frozen=True)
class Risk:
    """One thing that a run does with the user's rights."""

    part: Part
    action: str  # goes on from "it would"
    settings: object = None
    files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Trust:
    """Each risk is trusted by itself, together with the run's id. So an edit that changes what would run asks again.

    `--trust` also covers the content of the code's files. A run's maker may edit those, which are their own.
    """

    folder: Path
    run_id: str | None
    recipe: Recipe

    def require(self, *parts: Part) -> None:
        if untrusted := [risk.action for risk in self._risks(parts) if not self._is_given(risk)]:
            cause = "this run is not trusted, and it would" + "".join(f"\n  - {each}" for each in untrusted)
            raise UserError(str(self.folder), cause, "if you trust all of that, add `--trust`; once is enough")

    def give(self) -> None:
        try:
            for risk in self._risks():
                _remember(self._key_with_content(risk), f"{self.folder}: {risk.action}")
        except OSError as error:
            fix = "set XDG_STATE_HOME to a folder that only you can write to"
            raise UserError("--trust", f"cannot write to {trust_folder()}: {error.strerror}", fix) from None

    def give_as_maker(self) -> None:
        with suppress(OSError):  # it then needs `--trust`
            for risk in self._risks():
                _remember(self._key(risk), f"{self.folder}: {risk.action}")

    def _is_given(self, risk: Risk) -> bool:
        with suppress(OSError):
            folder = trust_folder()
            return (folder / self._key(risk)).exists() or (folder / self._key_with_content(risk)).exists()
        return False

    def _key(self, risk: Risk) -> str:
        return digest(self.run_id or self.folder.resolve(), risk.action, risk.settings)

    def _key_with_content(self, risk: Risk) -> str:
        return digest(self._key(risk), [checksum(file) for file in risk.files if file.is_file()])

    def _risks(self, parts: Collection[Part] | None = None) -> list[Risk]:
        grpo = without_secrets(recipe_values(self.recipe)).get("grpo", {})
        found = [*_model_risks(self.recipe, self.folder), *_grpo_risks(grpo), *_training_risks(self.recipe)]
        return [risk for risk in found if parts is None or risk.part in parts]


def trust_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "ft", "trusted")


def _remember(key: str, description: str) -> None:
    trust_folder().mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    (trust_folder() / key).write_text(description + "\n", encoding="utf-8", errors="backslashreplace")


def _model_risks(recipe: Recipe, folder: Path) -> Iterator[Risk]:
    """The model's own folder can hold code, so this trust stays with the place."""
    model = recipe.model
    names = [model.name, *recipe.other_models]
    folders = [folder / "model", *sorted(folder.glob("checkpoints/*")), *map(Path, names)]
    files = tuple(file for each in folders for pattern in _NAMING_CODE for file in sorted(each.glob(pattern)))
    action = f"run the Python code that comes with its weights, or with {', '.join(names)} (`trust_remote_code`)"
    yield Risk("model", action, (folder.resolve(), model.revision, model.trust_remote_code), files)
    if model.chat_template and Path(model.chat_template).suffix != ".jinja" and Path(model.chat_template).is_file():
        yield Risk("template", f"copy {model.chat_template} as its chat template")


def _grpo_risks(grpo: dict[str, Any]) -> Iterator[Risk]:
    for reference in filter(None, [*grpo.get("tools", ()), grpo.get("environment")]):
        yield from _code("tools", reference)
    for reward in grpo.get("rewards", ()):
        args = reward["args"]
        yield from _code("rewards", reward["name"], arguments_digest(args))
        if reward["name"] == "judge":
            key = f", and the environment variable {args['api_key_env']}," if args.get("api_key_env") else ""
            yield Risk("rewards", f"send your rows{key} to the judge at {args.get('url')}")


def _code(part: Part, reference: str, settings: object = None) -> Iterator[Risk]:
    """Nothing for a built-in, or for a file that is not here."""
    file, _, name = reference.rpartition(":")
    if os.path.isfile(file):  # noqa: PTH113 (it does not raise for a name that is too long)
        yield Risk(part, f"run {Path(file).absolute()}:{name}", settings, (Path(file),))


def _training_risks(recipe: Recipe) -> Iterator[Risk]:
    trl = recipe.trl
    if trl.use_vllm and trl.vllm_mode == "server":
        address = hide_secrets(trl.vllm_server_base_url or trl.vllm_server_host)
        yield Risk("training", f"send your rows and the weights to the vLLM server at {address}", trl.vllm_server_port)
    for tracker in recipe.report_to:
        if tracker != "tensorboard":
            yield Risk("training", f"send its metrics to {tracker}")
