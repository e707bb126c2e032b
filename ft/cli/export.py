from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import AcceptChanges, LlamaCppFolder, ModelName, Trust
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, plain, print_table, typed
from ft.engine.core.imports import heavy_imports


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
    trust: Trust = False,
) -> None:
    """Write the tuned model in a form that runs without ft."""
    with StatusLine() as status:
        exported = commands.export(
            model,
            Caller(status, heavy_imports),
            format=kind.value,
            out=out,
            quantize=quantize,
            checkpoint=checkpoint,
            dtype=dtype and dtype.value,
            base=base,
            llama_cpp=llama_cpp,
            check=check,
            push=push,
            public=public,
            overwrite=overwrite,
            accept_changes=accept_changes,
            trust=trust,
        )
    shipped = exported.shipped
    target = exported.order.target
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
    if address := exported.upload():
        console.print(plain(f"Uploaded to {address}"), soft_wrap=True)
