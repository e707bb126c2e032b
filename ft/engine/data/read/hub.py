"""Opens a data set on the Hub: downloaded whole, or streamed as far as it is needed."""

import sys
from collections.abc import Iterator
from typing import Any

from ft.engine.store.cache import digest
from ft.errors import UserError, brief
from ft.recipes.schema import Source
from ft.recipes.split import Split

FIRST_STREAMED_ROWS = 1000  # where nothing says yet how many are needed


def load_hub_data(source: Source) -> Any:
    try:
        return _streamed(source) if source.stream else _load(source, str(Split.parse(source.split) or source.split))
    except Exception as error:  # its loaders pass on errors of the network, the Hub and every file format
        fix = "check the path, or the data set's name, `subset` and `split`; a private one needs `hf auth login`"
        cause = f"this is no file here, and it did not load as a Hub data set ({brief(error.__cause__ or error)})"
        raise UserError(source.path, cause, fix) from None


def _load(source: Source, split: str, **options: Any) -> Any:
    import datasets

    if source.files:  # they are all of the split, and the data set's own counts do not hold for them
        options |= {"data_files": {split.partition("[")[0]: source.files}, "verification_mode": "no_checks"}
    if source.revision:
        options["revision"] = source.revision
    return datasets.load_dataset(source.path, source.subset, split=split, **options)


def _streamed(source: Source) -> Any:
    """`datasets` keeps the rows on disk, so that a later start reads the same ones."""
    import datasets

    split = Split.parse(source.split) or Split()
    wanted = split.rows(sys.maxsize)[: source.max_rows or FIRST_STREAMED_ROWS]
    stream = _load(source, split.name, streaming=True)
    undecoded = stream.decode(enable=False) if stream.features else stream

    def rows() -> Iterator[dict[str, Any]]:
        yield from undecoded.skip(wanted.start).take(len(wanted))

    name = digest(source.path, source.subset, source.files, source.revision, split.name, wanted.start, wanted.stop)
    return datasets.Dataset.from_generator(rows, features=stream.features, fingerprint=name[:32])
