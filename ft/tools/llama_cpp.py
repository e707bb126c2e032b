"""Finds and runs llama.cpp's own converter and quantizer."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ft.errors import RunError, UserError, suggest

AUTO = "auto"
PROJECTOR_PREFIX = "mmproj-"  # of the file with the tower and the projector
_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
UNQUANTIZED = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_CONVERTERS_OWN = (*UNQUANTIZED, "q8_0")
# Those that need no importance matrix.
_QUANTIZERS_OWN = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k", AUTO),
)
_INSTALL = """\
install a build that has it (later ones on conda-forge have no converter), and the converter's two libraries:
  conda create -p ~/llama.cpp -c conda-forge llama.cpp=8646
  pip install gguf sentencepiece
then add `--llama-cpp ~/llama.cpp`, or put its bin folder on PATH. A built clone of llama.cpp works too."""
_LINES_OF_LOG = 6


@dataclass(frozen=True)
class LlamaCpp:
    kind: str
    converter: Path
    quantizer: Path | None
    server: Path | None = None  # to measure a quantized type; `auto` cannot do without it

    @classmethod
    def find(cls, folder: Path | None, kind: str) -> "LlamaCpp":
        kind = kind.lower()
        if kind not in (kinds := _CONVERTERS_OWN + _QUANTIZERS_OWN):
            raise UserError("--quantize", f"`{kind}` is not a type that ft offers", suggest(kind, kinds))
        where = f"in {folder}" if folder else "on PATH"
        places = _places(folder)
        converter = next((place / _CONVERTER for place in places if (place / _CONVERTER).is_file()), None)
        if converter is None:
            raise UserError("--format gguf", f"llama.cpp's {_CONVERTER} is not {where}", _INSTALL)
        converter = converter.resolve()
        quantizer = shutil.which(_QUANTIZER, path=os.pathsep.join(map(str, places + _inside(converter.parent))))
        if kind in _QUANTIZERS_OWN and not quantizer:
            raise UserError("--quantize", f"llama.cpp's {_QUANTIZER} is not {where}", _INSTALL)
        libraries = ["gguf"] * (not (converter.parent / "gguf-py").is_dir()) + ["sentencepiece"]
        if missing := " ".join(name for name in libraries if not find_spec(name)):
            raise UserError("--format gguf", "llama.cpp's converter lacks a library", f"run: pip install {missing}")
        server = find_server(folder, "--quantize") if kind == AUTO else _server(folder)
        return cls(kind, converter, Path(quantizer) if quantizer and kind in _QUANTIZERS_OWN else None, server)

    @property
    def source_dtype(self) -> str:
        """Of the weights to convert. The converter rounds to the nearest, so it must get them in its own type."""
        return UNQUANTIZED.get(self.kind, "float16")

    def convert(self, folder: Path, name: str, file: Path) -> None:
        """It runs in ft's Python, which has the torch and the transformers that it needs."""
        kind = "f16" if self.quantizer else self.kind
        _run([sys.executable, self.converter, folder, "--outfile", file, "--outtype", kind, f"--model-name={name}"])

    def convert_projector(self, folder: Path, name: str, file: Path) -> None:
        options = [
            "--mmproj",
            "--outtype",
            self.kind if self.kind in ("f32", "bf16") else "f16",
            f"--model-name={name}",
        ]
        _run([sys.executable, self.converter, folder, "--outfile", file, *options])

    def quantize(self, source: Path, file: Path) -> None:
        assert self.quantizer is not None
        _run([self.quantizer, source, file, self.kind.upper()])


def find_server(folder: Path | None, needed_by: str) -> Path:
    if server := _server(folder):
        return server
    raise UserError(needed_by, f"llama.cpp's {_SERVER} is not {f'in {folder}' if folder else 'on PATH'}", _INSTALL)


def _server(folder: Path | None) -> Path | None:
    server = shutil.which(_SERVER, path=os.pathsep.join(map(str, _places(folder))))
    return Path(server) if server else None


def _places(folder: Path | None) -> list[Path]:
    return _inside(folder.expanduser()) if folder else [Path(each) for each in os.get_exec_path() if each]


def _inside(folder: Path) -> list[Path]:
    return [folder, folder / "bin", folder / "build" / "bin"]


def _run(command: list[str | Path]) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        tool = next(each.name for each in command if isinstance(each, Path))
        lines = [x for x in result.stdout.splitlines() if x[:1].strip() and not x.startswith(("INFO", "Traceback"))]
        raise RunError(
            f"llama.cpp's {tool} failed, so nothing was exported. If it does not know this model or its tokenizer, "
            "a newer llama.cpp may. It said:\n  " + "\n  ".join(line[:300] for line in lines[-_LINES_OF_LOG:])
        )
