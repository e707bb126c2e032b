"""What to export and where to, checked before any weights are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ft.errors import UserError
from ft.recipes.schema import method_of
from ft.tools.export.target import Target
from ft.tools.llama_cpp import LlamaCpp
from ft.tools.options import ExportOptions
from ft.tools.stored import Named, short_name

if TYPE_CHECKING:
    from ft.tools.export.push import Push


@dataclass(frozen=True)
class Order:
    model: Named
    name: str
    options: ExportOptions
    target: Target
    llama_cpp: LlamaCpp | None
    push: "Push | None"

    @classmethod
    def of(cls, model: Named, options: ExportOptions) -> "Order":
        name = short_name(model).rpartition("/")[2]
        if options.format == "gguf" and not (isinstance(model, str) or method_of(model.recipe).writes_text):
            raise UserError(str(model.path), "this is a reward model, which has no GGUF form", "use `--format merged`")
        tools = LlamaCpp.find(options.llama_cpp, options.quantize or "f16") if options.format == "gguf" else None
        out = options.out or Path(f"{name}-{tools.kind if tools else options.format}")
        target = Target.of(out, name, tools.kind if tools else None, overwrite=options.overwrite)
        target.check()
        from ft.tools.export.push import Push  # it imports the Hub's client

        push = Push(options.push, options.public, options.overwrite) if options.push else None
        if push:
            push.check()
        return cls(model, name, options, target, tools, push)
