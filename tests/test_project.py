import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ft
from ft.backends.attention import BACKENDS
from ft.recipes.load import load_recipe
from ft.recipes.methods import METHODS
from ft.recipes.reference import reference
from ft.recipes.shape import shapes_at
from tests.support import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_recipe_is_valid(path):
    assert load_recipe(path).data.train[0].path.startswith(str(ROOT / "examples"))


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/recipe.md").read_text() == reference() + "\n", "run `make docs`"


@pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]),
    ids=lambda path: path.name,
)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_for_users_of_other_tools_names_keys_that_exist():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    keys = re.findall(r"`([a-z_.]+)`", " ".join(first_cells))
    assert len(keys) > 40
    assert [key for key in keys if not shapes_at(tuple(key.split(".")))] == []


def test_the_public_names():
    assert ft.__all__ == ["Recipe", "RunError", "UserError", "audit", "evaluate", "export", "kernels", "load", "run"]
    assert ft.kernels.__all__ == ["token_logprobs"]


def source_trees():
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in (ROOT / "ft").rglob("*.py")}


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines)
    declared = {canonicalize_name(Requirement(line).name) for line in (*project["dependencies"], *extras)}
    nodes = [node for tree in source_trees().values() for node in ast.walk(tree)]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    used_only_if_installed = {"flash_attn", "flash_attn_interface", "xformers", "unsloth", "vllm"}
    packages = {name.partition(".")[0] for name in imported} - {"ft", *sys.stdlib_module_names, *used_only_if_installed}
    owners = packages_distributions()
    assert [name for name in packages if canonicalize_name(owners.get(name, [name])[0]) not in declared] == []


def test_few_files_know_a_method_by_name():
    own = {"ft/recipes/methods.py", *(f"ft/engine/methods/{name}.py" for name in METHODS)}

    def compares_a_name(node):
        parts = ast.walk(node) if isinstance(node, ast.Compare) else node.keys if isinstance(node, ast.Dict) else []
        return any(isinstance(part, ast.Constant) and part.value in tuple(METHODS) for part in parts)

    files = [
        name for name, tree in source_trees().items() if name not in own and any(map(compares_a_name, ast.walk(tree)))
    ]
    assert 0 < len(files) <= 6, files


def test_each_entry_of_a_table_has_its_file():
    for table, folder in ((METHODS, "methods"), (BACKENDS, "attention/backends")):
        assert {path.stem for path in (ROOT / "ft/engine" / folder).glob("*.py")} - {
            "__init__",
            "method",
            "user_code",
        } == set(table)
