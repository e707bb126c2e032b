"""Installs other libraries into a folder for PYTHONPATH, and leaves the environment as it is.

Usage: other_libraries.py oldest|tasks|clients FOLDER

`oldest` has Hugging Face's libraries at the lowest versions that pyproject.toml allows. `tasks` has what pip would add
for `.[all,tasks]`, and so also shows that pip can resolve that. `clients` has what it would add for the
programs that `ft serve` is tried with.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
INSTALL = [sys.executable, "-m", "pip", "install", "--quiet"]
TRIED = ("accelerate", "datasets", "huggingface-hub", "peft", "transformers", "trl")
NEEDED_BY_THOSE = ["httpx", "httpcore"]
CLIENTS = ["instructor", "langchain-openai", "openai-agents"]
SECONDS_TO_RESOLVE = 120


def oldest() -> list[str]:
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    tried = [each for each in map(Requirement, lines) if each.name in TRIED]
    lowest = [f"{each.name}=={bound.version}" for each in tried for bound in each.specifier if bound.operator == ">="]
    return lowest + NEEDED_BY_THOSE


def added_for(*requirements: str) -> list[str]:
    command = [*INSTALL, "--dry-run", "--report", "-", *requirements]
    report = json.loads(subprocess.check_output(command, timeout=SECONDS_TO_RESOLVE))
    added = [each["metadata"] for each in report["install"] if not each["is_direct"]]
    return [f"{each['name']}=={each['version']}" for each in added]


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    wanted = {"tasks": [f"{ROOT}[all,tasks]"], "clients": CLIENTS}
    packages = oldest() if kind == "oldest" else added_for(*wanted[kind])
    subprocess.run([*INSTALL, "--no-deps", "--no-compile", "--target", folder, *packages], check=True)
