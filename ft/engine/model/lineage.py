"""What a run stands on: its base, and the adapter that it went on from. run.json holds them under `origin`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import hf_hub_download

from ft.engine.core.events import Notice, Report
from ft.engine.model.hub import cached_commit, is_offline
from ft.engine.store.cache import digest
from ft.engine.store.checksums import remembered_checksum
from ft.engine.store.identity import content_digest
from ft.engine.store.spec import ModelSpec
from ft.errors import UserError
from ft.recipes.schema import Model

Role = Literal["base", "adapter"]
_KEYS = {"base": "model.name", "adapter": "lora.start_from"}
_FILES = {
    "base": ("config.json", "model*.safetensors", "pytorch_model*.bin"),
    "adapter": ("adapter_config.json", "adapter_model.safetensors"),
}


@dataclass(frozen=True)
class Part:
    """A model on the Hub has a commit, and a folder has a checksum of its config and every byte of its weights."""

    name: str
    commit: str | None
    sha256: str | None

    @classmethod
    def of(cls, role: Role, name: str, revision: str | None = None) -> "Part":
        if not Path(name).is_absolute():
            return cls(name, cached_commit(name, revision), None)
        files = sorted(file for pattern in _FILES[role] for file in Path(name).glob(pattern) if file.is_file())
        return cls(name, None, digest([remembered_checksum(file) for file in files]))


def origin_of(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    parts = {"base": Part.of("base", spec.weights.name, spec.weights.revision)}
    if spec.saved_adapter:
        parts["adapter"] = Part.of("adapter", str(spec.saved_adapter))
    return {role: asdict(part) for role, part in parts.items()}


def changed_parts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The recipe's keys for the folders whose content differs between two origins."""
    return [_KEYS[role] for role in now if before.get(role, {}).get("sha256") not in (None, now[role]["sha256"])]


@dataclass(frozen=True)
class Lineage:
    """Holds today's files against what the run in `folder` recorded."""

    folder: Path
    record: dict[str, Any]
    accept_changes: bool
    report: Report

    def checked_base(self, model: Model, *, is_needed: bool = True) -> Model:
        """The settings that load the run's own base: for a model on the Hub, the commit that it trained on."""
        if Path(model.name).is_absolute():
            if is_needed and not Path(model.name).is_dir():
                fix = f"put it back, or give its new place as `model.name` in {self.folder / 'recipe.yaml'}"
                raise UserError(model.name, "the model that this run started from is gone", fix)
            self.check("base", model.name, is_needed=is_needed)
            return model
        stored = self.record["origin"]["base"]
        if stored["name"] != model.name:
            self.refuse_or_warn(
                model.name, f"the run in {self.folder} was trained on {stored['name']}", is_needed=is_needed
            )
            return model
        commit = stored["commit"]
        if not isinstance(commit, str):
            return model
        if not is_needed or _can_be_fetched(model.name, commit):
            return model.model_copy(update={"revision": commit})
        if cached_commit(model.name, model.revision) or not is_offline(model.name, model.revision):
            cause = f"the run in {self.folder} was trained on its commit {commit[:12]}, which cannot be fetched"
            self.refuse_or_warn(model.name, cause)
        return model

    def check(self, role: Role, name: str, *, is_needed: bool = True) -> None:
        """Refuses a folder that has changed, or only says so if the result does not depend on it."""
        if not (Path(name).is_dir() and (stored := self.record["origin"].get(role))):
            return
        if "samples" in stored:  # of all its files, which a harmless edit changes too
            has_changed = stored["samples"] not in (None, content_digest(Path(name)))
            is_needed = False
        else:
            has_changed = stored["sha256"] != Part.of(role, name).sha256
        if has_changed:
            what = "base model" if role == "base" else "adapter"
            cause = f"this {what} has changed since the run in {self.folder} was trained on it"
            self.refuse_or_warn(name, cause, is_needed=is_needed)

    def refuse_or_warn(self, name: str, cause: str, *, is_needed: bool = True) -> None:
        if is_needed and not self.accept_changes:
            fix = "put the old one back, or train the run again; or add `--accept-changes` to use it as it is now"
            raise UserError(name, cause, fix)
        self.report(Notice(f"Warning: {name}: {cause}."))


def _can_be_fetched(name: str, commit: str) -> bool:
    try:
        hf_hub_download(name, "config.json", revision=commit, local_files_only=is_offline(name, commit))
    except Exception:  # the client passes on errors of the network and of the Hub
        return False
    return True
