"""Where an export goes. It is written aside and renamed, and replaces only what it was asked to."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from ft.engine.store.atomic import is_failed_write, swap_in, sync
from ft.engine.store.schema_files import SCHEMA
from ft.errors import RunError, UserError
from ft.recipes.units import fitting_size
from ft.tools.llama_cpp import PROJECTOR_PREFIX

RECORD = "ft-export.json"
_ANOTHER = "choose another `--out`"
_PARTIAL, _LOCK = ".partial-", ".lock"
_SCRATCH = re.compile(r"\..+\.partial-\w+")
_IN_SCRATCH = {_LOCK, "made", "merged", "merged.gguf", "checkpoint", "types", "earlier"}


@dataclass(frozen=True)
class Target:
    """A folder of its own, or with `is_file` a GGUF file with its companions beside it."""

    path: Path
    overwrite: bool
    gguf: str | None
    card: str = "README.md"
    modelfile: str = "Modelfile"
    is_file: bool = False

    @classmethod
    def of(cls, out: Path, run_name: str, gguf_type: str | None, *, overwrite: bool) -> "Target":
        path = out.resolve()
        if path.suffix.lower() != ".gguf" or path.is_dir():
            name = re.sub(r"[^\w.-]+", "-", run_name).strip("-.") or "model"
            return cls(path, overwrite, gguf_type and f"{name}-{gguf_type}.gguf")
        if not gguf_type:
            raise UserError("--out", "a merged model is a folder, not a .gguf file", "add `--format gguf`")
        if not path.name.isprintable():
            raise UserError("--out", "this name holds a control character", _ANOTHER)
        usual = path.with_name("Modelfile")
        is_ours = usual.is_file() and f"\nFROM ./{path.name}\n" in usual.read_text(encoding="utf-8", errors="replace")
        modelfile = usual.name if is_ours or not os.path.lexists(usual) else f"{path.stem}.Modelfile"
        return cls(path, overwrite, path.name, f"{path.stem}.md", modelfile, is_file=True)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_file else self.path

    @property
    def projector(self) -> str:
        return f"{PROJECTOR_PREFIX}{self.gguf}"

    @property
    def schema(self) -> str:
        return f"{self.path.stem}.{SCHEMA}" if self.is_file else SCHEMA

    def check(self) -> None:
        if self.is_file:
            names = self.path.name, self.projector, self.card, self.modelfile, self.schema
            for path in (self.folder / name for name in names):
                if os.path.lexists(path) and not (self.overwrite and path.is_file()):
                    raise self._taken(path)
        elif self.path.exists() and not self.path.is_dir():
            raise UserError(str(self.path), "this is a file, and the export is a folder", _ANOTHER)
        elif self.path == Path.cwd():
            raise UserError("--out", "the export would replace the working folder", "name a folder inside it")
        elif self.path.exists() and (present := _files(self.path)):
            if others := sorted(set(present) - set(self._written_before())):
                cause = f"this folder holds files that are not from an export, such as {others[0]}"
                raise UserError(str(self.path), cause, _ANOTHER)
            if not self.overwrite:
                raise self._taken(self.path)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder on the same disk. Those of exports that were killed are cleared first."""
        home = self.path if self._is_filled_in_place else self.path.parent
        with ExitStack() as stack:
            try:
                home.mkdir(parents=True, exist_ok=True)
                _clear_leftovers(home)
                prefix = f".{self.path.name}{_PARTIAL}"
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=home)))
                stack.enter_context(filelock.FileLock(scratch / _LOCK))
            except OSError as error:
                raise UserError(str(self.path), f"cannot write here: {error.strerror}", _ANOTHER) from None
            try:
                yield scratch
            except Exception as error:
                if not is_failed_write(error):
                    raise
                written = fitting_size(sum(file.lstat().st_size for file in scratch.rglob("*")))
                free, cause = fitting_size(shutil.disk_usage(home).free), getattr(error, "strerror", None) or error
                place = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
                raise RunError(
                    f"Nothing was exported to {self.path}: {cause}{place}. {written} had been written, and the disk "
                    f"had {free} left. Free some space, or {_ANOTHER}."
                ) from None

    def put_in_place(self, made: Path) -> list[str]:
        """Returns the names of the export's files."""
        names = _files(made)
        self.check()  # something may have appeared in the meantime
        if self.is_file:
            for name in sorted(names, key=lambda name: name != self.gguf):
                sync(made / name)
                (made / name).replace(self.folder / name)
        else:
            (made / RECORD).write_text(json.dumps({"files": names}, indent=2) + "\n", encoding="utf-8")
            if self._is_filled_in_place:
                self._move_in(made, names)
            else:
                swap_in(made, self.path, backup=made.with_name("earlier"))
        return names

    @property
    def _is_filled_in_place(self) -> bool:
        """A mount point cannot be renamed, and nor can a folder in one that we may not write."""
        return self.path.is_dir() and (_is_mount_point(self.path) or not os.access(self.path.parent, os.W_OK))

    def _move_in(self, made: Path, names: list[str]) -> None:
        """The list of files goes first, so that the next export may replace what a kill leaves."""
        for name in self._written_before()[1:]:
            if name in _files(self.path):
                (self.path / name).unlink()
        for name in [RECORD, *names]:
            sync(made / name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (made / name).replace(self.path / name)

    def _written_before(self) -> list[str]:
        with suppress(OSError, ValueError, TypeError, KeyError):
            return [RECORD, *json.loads((self.path / RECORD).read_text(encoding="utf-8"))["files"]]
        return []

    def _taken(self, path: Path) -> UserError:
        return UserError(str(path), "this already exists", f"add `--overwrite` to replace it, or {_ANOTHER}")


def _files(folder: Path) -> list[str]:
    """Without our scratch folders, and the folder that a new ext4 volume comes with."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return sorted(x.as_posix() for x in paths if x.parts[0] != "lost+found" and not _is_scratch(folder / x.parts[0]))


def _is_scratch(path: Path) -> bool:
    return bool(_SCRATCH.fullmatch(path.name)) and path.is_dir() and {x.name for x in path.iterdir()} <= _IN_SCRATCH


def _clear_leftovers(home: Path) -> None:
    """A live export holds its lock, which the system frees when its process dies."""
    for scratch in home.glob(f".*{_PARTIAL}*"):
        with suppress(OSError):  # a timeout too
            if _is_scratch(scratch) and any(scratch.iterdir()):
                with filelock.FileLock(scratch / _LOCK, timeout=0):
                    replaced = home / scratch.name[1:].rpartition(_PARTIAL)[0]
                    if (scratch / "earlier").exists() and not replaced.exists():  # killed between two renames
                        (scratch / "earlier").rename(replaced)
                shutil.rmtree(scratch)


def _is_mount_point(path: Path) -> bool:
    """A folder that is bound from the same disk, as in a container, shows only in Linux's own list."""
    with suppress(OSError):
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
        return str(path).replace(" ", "\\040") in points or path.is_mount()
    return os.path.ismount(path)
