"""`ft init --from`: another tool's YAML file as a recipe for the same training."""

import shlex
from collections.abc import Callable
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.errors import UserError
from ft.recipes import rules
from ft.recipes.draft import Draft
from ft.recipes.foreign import refuse_unconvertible, tool_of
from ft.recipes.foreign_keys import AXOLOTL, LLAMA_FACTORY, TOOLS, TRL
from ft.recipes.load import validated
from ft.tools.convert.axolotl import convert_axolotl
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.devices import put_devices
from ft.tools.convert.leftovers import account_for_the_rest
from ft.tools.convert.llama_factory import convert_llama_factory
from ft.tools.convert.trl import convert_trl
from ft.tools.init.files import SCHEMA_LINE, create, refuse_taken, write_schema

_CONVERTERS: dict[str, Callable[[Conversion, str | None], None]] = {
    AXOLOTL: convert_axolotl,
    LLAMA_FACTORY: convert_llama_factory,
    TRL: convert_trl,
}


def convert(file: Path, method: str | None, out: Path) -> Conversion:
    """Reads the file and checks the recipe, but writes nothing."""
    draft = Draft.from_file(file)
    refuse_unconvertible(draft.values, str(file))
    if not (tool := tool_of(draft.values)):
        if {"model", "data"} <= draft.values.keys():
            raise UserError(str(file), "this is an ft recipe already", f"run it: ft run {shlex.quote(str(file))}")
        cause = f"this is not a file for {', '.join(TOOLS[:-1])} or {TOOLS[-1]}"
        raise UserError(str(file), cause, "give one that has `base_model` or `model_name_or_path`")
    conversion = Conversion(tool, draft, out)
    for _, problem in draft.problems:
        conversion.warn(f"{problem.where}: {problem.cause}", f"the last one counts, as in {tool}")
    _CONVERTERS[tool](conversion, method)
    put_devices(conversion)
    account_for_the_rest(conversion)
    _check(conversion)
    return conversion


def write_converted(file: Path, method: str | None, out: Path | None, report: Report) -> Path:
    refuse_taken(out := out or Path(f"{file.stem}.ft.yaml"))
    conversion = convert(file, method, out)
    for path in conversion.files:
        refuse_taken(path)
    for path, text in conversion.files.items():
        create(path, text)
    heading = [
        SCHEMA_LINE,
        f"From {file.name}, a file for {conversion.tool}. Where that is silent, its defaults apply.",
    ]
    create(out, conversion.sheet.text(heading, _listing(conversion)))
    write_schema(out, report)
    for text in dict.fromkeys([*(f"Warning: {each}" for each in conversion.warnings), *conversion.to_fill_in]):
        report(Notice(text))
    return out


def _check(conversion: Conversion) -> None:
    """A value that ft refuses is blamed on the line that it came from."""
    draft = Draft.from_mapping(conversion.sheet.values())
    for ours, theirs in conversion.sources.items():
        draft.origins[tuple(ours.split("."))] = conversion.draft.origin(tuple(theirs[0].split(".")) if theirs else ())
    rules.refuse_idle_keys(draft)
    validated(draft)


def _listing(conversion: Conversion) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, why in conversion.not_needed.items():
        by_reason.setdefault(why, []).append(name)
    parts = {
        "Not supported": [
            f"{name}: {instead}" if instead else name for name, instead in conversion.not_supported.items()
        ],
        "Not needed": [f"{', '.join(names)}: {why}" for why, names in by_reason.items()],
    }
    return [line for title, lines in parts.items() if lines for line in ("", title, *(f"  {each}" for each in lines))]
