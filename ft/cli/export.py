from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ft.cli.options import AcceptChanges, LlamaCppFolder, ModelName
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain, print_table, typed
from ft.engine.core.imports import heavy_imports
from ft.tools.export.order import Order
from ft.tools.options import ExportOptions
from ft.tools.stored import open_run_or_model


class _Format(StrEnum):
    merged = "merged"
    gguf = "gguf"


class _Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    model: ModelName,
    kind: Annotated[
        _Format, typer.Option("--format", help="A transformers folder, or a file for llama.cpp and Ollama.")
    ] = _Format.merged,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A new folder, or a .gguf file; else MODEL's name and the format."),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="For gguf: q8_0, q4_k_m and so on, or auto; else f16.")
    ] = None,
    checkpoint: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Export this checkpoint, and not the run's model.")
    ] = None,
    dtype: Annotated[
        _Dtype | None, typer.Option(help="Of the merged weights; else as wide as the run's and its base's.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Merge into these weights, unquantized, instead of the run's.")
    ] = None,
    llama_cpp: LlamaCppFolder = None,
    check: Annotated[bool, typer.Option(help="Load the result, and compare its logits with the tuned model's.")] = True,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload it to a private Hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let that repository be public.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Write the tuned model in a form that runs without ft."""
    named = open_run_or_model(model, accept_changes=accept_changes, checkpoint=checkpoint)
    weights = {"checkpoint": checkpoint, "dtype": dtype and dtype.value, "base": base, "check": check}
    place = {"out": out, "overwrite": overwrite, "push": push, "public": public}
    options = ExportOptions.of(format=kind.value, quantize=quantize, llama_cpp=llama_cpp, **weights, **place)
    order = Order.of(named, options)
    with heavy_imports():
        from ft.tools.export import ship

    with StatusLine() as status:
        shipped = ship.export(order, status)
    target = order.target
    console, size = new_console(), sum(file.stat().st_size for file in shipped.files.values())
    print_table(console, f"Wrote {near(target.path)} ({size / 1e6:,.0f} MB)", shipped.facts.items())
    if shipped.gguf:
        gguf, modelfile = (typed(target.folder / name) for name in (shipped.gguf, target.modelfile))
        projector = f" --mmproj {typed(target.folder / target.projector)}" * shipped.has_projector
        print_table(
            console, "\nTo serve it", [[f"llama-server -m {gguf}{projector}"], [f"ollama create NAME -f {modelfile}"]]
        )
    card = near(target.folder / target.card)
    console.print(plain(f"\nThe model card, with how to use it, is {card}"), soft_wrap=True)
    if order.push:
        address = order.push.upload(shipped.files, f"Export {order.name}")
        console.print(plain(f"Uploaded to {address}"), soft_wrap=True)
