"""Each command imports only the libraries that it needs."""

import json
import subprocess
import sys
from pathlib import Path

from tests.processes import write_recipe
from tests.shipping import ticket_data
from tests.support import Run, recipe_for

FOR_A_MODEL = {"torch", "transformers", "peft", "numpy"}
FOR_TRAINING = {"trl", "transformers.trainer", "datasets", "pandas"}
FOR_OTHER_FILES = {"pyarrow", "openpyxl"}
FOR_SERVING = {"fastapi", "uvicorn"}
# One process runs them all, so the commands that need least come first.
WITHOUT_A_MODEL = ["--help", "schema", "report run"]
WITH_A_MODEL = [
    "init tickets.csv --answer team --model base",
    "check recipe.yaml",
    "run recipe.yaml",  # it is finished
    "chat run --prompt pay --max-new-tokens 1",
    "predict run --data tickets.csv --out answers.csv",
    "eval run --limit 2 --max-new-tokens 1",
    "export run --format merged",
]
RUN_EACH = """
import gc, json, pathlib, sys
from ft.cli.app import app
after = {}
for line in sys.argv[1:]:
    gc.unfreeze()
    app(line.split(), standalone_mode=False)
    after[line] = {"modules": list(sys.modules), "frozen": gc.get_freeze_count(), "collects": gc.isenabled()}
pathlib.Path("after.json").write_text(json.dumps(after))
"""


def test_what_each_command_imports(tiny):
    blocks = {"data": ticket_data("."), "train": {"max_steps": 1}}
    Path("base").symlink_to(tiny())
    Run(tiny(), **blocks)
    write_recipe(recipe_for(tiny(), **blocks))
    command = [sys.executable, "-c", RUN_EACH, *WITHOUT_A_MODEL, *WITH_A_MODEL]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
    after = json.loads(Path("after.json").read_text())
    watched = FOR_A_MODEL | FOR_TRAINING | FOR_OTHER_FILES | FOR_SERVING
    imported = {line: watched.intersection(each["modules"]) for line, each in after.items()}
    assert imported == {line: FOR_A_MODEL if line in WITH_A_MODEL else set() for line in after}
    assert [line for line, each in after.items() if each["frozen"]] == WITH_A_MODEL
    assert all(each["collects"] for each in after.values())
