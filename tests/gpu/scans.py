"""Twins of the Triton scan's entries, which read its table of chunks segment by segment."""

import torch

from ft.engine.core.batch import Segments
from ft.engine.recurrence.chunks import Chunks
from ft.kernels.scan import CHUNK, LANES, ChunkRow, ScanInputs, scan


def scan_table(inputs, table):
    return _by_segment(inputs, table, ())[0]


def scan_from(inputs, table, initial):
    output, states = _by_segment(inputs, table, initial)
    spoiled = torch.full_like(initial[0], torch.nan)
    return output, torch.stack([states.get(chunk, spoiled) for chunk in range(max(states) + 1)]).to(output.dtype)


def _by_segment(inputs, table, initial):
    rows = [ChunkRow(*row) for row in table[2 * LANES + 1 :].view(-1, len(ChunkRow._fields)).tolist()]
    states = {len(rows) + root: state for root, state in enumerate(initial)}
    output = 0 * inputs.value  # a capture's table is empty
    for chunk, row in enumerate(rows):
        if row.rest and row.first == chunk:
            tokens = slice(row.start, row.start + row.rest)
            chunks = Chunks(Segments((row.rest,), (-1,)), table.device)
            own = ScanInputs(*(x[tokens] for x in inputs[:5]), inputs.skip)
            before = None if row.parent < 0 else states[row.parent][None]
            output[tokens], last = scan(own, chunks.levels, chunks.ranks_at([row.rest - 1]), before)
            states[chunk + (row.rest - 1) // CHUNK] = last[0]
    return output, states
