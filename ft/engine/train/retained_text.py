"""The general text of `train.retain`: where it is written, and where it is kept.

Rounding can change a sampled token, and with it the rest of a row. So the text is not written by the model that trains.
Rank 0 loads the base alone, on a route that no `engine` key chooses, and samples blocks of a fixed size. The cache
gives other runs the same blocks, and the run's folder gives them to a later start.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.example import Example
from ft.engine.device.memory import free_memory, is_out_of_memory
from ft.engine.methods.retain import general_text
from ft.engine.methods.retain.retention import BLOCK_ROWS
from ft.engine.model.base import Base
from ft.engine.model.model import Model
from ft.engine.plan.frozen import Frozen, streams_for_inference
from ft.engine.store.cache import digest, recall, remember
from ft.engine.store.folder import RunFolder
from ft.engine.store.spec import Unfrozen
from ft.engine.train.job import Job
from ft.engine.train.load import own_device
from ft.engine.train.resume import Start
from ft.errors import RunError
from ft.recipes.schema import Engine, Lora

_TOO_LARGE = (
    "The device ran out of memory while the base wrote general text, which it does in one process. Set a lower "
    "`engine.memory_limit` or `model.quantize: 4bit`, or remove `train.retain`."
)
_Block = list[dict[str, Any]]  # each row's `prompt_ids`, `answer_ids` and `text`


@dataclass(frozen=True)
class RetainedText:
    blocks: list[_Block]

    @property
    def lines(self) -> list[dict[str, Any]]:
        return [line for block in self.blocks for line in block]

    @property
    def examples(self) -> list[Example]:
        return [Example.of(np.array(line["prompt_ids"], np.int32), line["answer_ids"]) for line in self.lines]

    @property
    def digests(self) -> list[str]:
        return list(map(digest, self.blocks))


def retained_text(job: Job, folder: RunFolder, start: Start, report: Report) -> RetainedText | None:
    """Call it before the weights are loaded for training, so that the two models are never in memory together."""
    if not job.recipe.train.retain:
        return None
    return job.process_group.on_main(lambda: _stored_or_written(job, folder, start, report))


def _stored_or_written(job: Job, folder: RunFolder, start: Start, report: Report) -> RetainedText:
    recorded = start.record.get("general_text", [])
    lines = folder.general_text() if recorded else []
    stored = [lines[first : first + BLOCK_ROWS] for first in range(0, len(lines), BLOCK_ROWS)]
    intact = {number: x for number, x in enumerate(stored[: len(recorded)]) if digest(x) == recorded[number]}
    count = job.rotation.blocks_for(len(job.schedule))
    blocks = intact | _written(job, [number for number in range(count) if number not in intact], report)
    text = RetainedText([blocks[number] for number in range(count)])
    if text.digests[: len(recorded)] != recorded[:count]:
        lost = f"The general text in {folder.path} is damaged, and the base has not written the same again"
        report(Notice(f"Warning: {lost}. The run goes on with the new text."))
    return text


def _written(job: Job, numbers: list[int], report: Report) -> dict[int, _Block]:
    base = _as_found(job)
    hardware = job.planner.hardware
    dtype = job.planner.needs.dtype

    @cache
    def model() -> Model:
        report(Working("The base is writing general text, for `train.retain`"))
        job.common.forget("weights")
        streams = streams_for_inference(base, hardware, dtype, Engine(memory_limit=job.recipe.engine.memory_limit))
        return Frozen("model.name", base.settings.name, base).load(own_device(job), hardware, streams=streams)

    key = general_text.writer_key(base, job.origin, dtype)
    try:
        return {number: recall(key, number) or _block(model, base, key, number) for number in numbers}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(_TOO_LARGE) from None
    finally:
        model.cache_clear()
        free_memory(torch.device(hardware.device))


def _block(model: Callable[[], Model], base: Base, key: str, number: int) -> _Block:
    rows = range(number * BLOCK_ROWS, (number + 1) * BLOCK_ROWS)
    block = [
        {
            "prompt_ids": each.tokens[~each.supervised].tolist(),
            "answer_ids": each.tokens[each.supervised].tolist(),
            "text": base.tokenizer.decode(base.renderer.parse.decoder.known(each.tokens.tolist())),
        }
        for each in general_text.write(model(), base, general_text.Purpose.RETAIN, rows)
    ]
    remember(block, key, number)
    return block


def _as_found(job: Job) -> Base:
    """The model before the first step, in the run's dtype, and without a new adapter."""
    spec = job.base.spec
    adapter = Lora(start_from=str(spec.saved_adapter)) if spec.saved_adapter else None
    spec = replace(spec, adapter=adapter, vision="frozen", unfrozen=Unfrozen())
    return replace(job.base, spec=spec.with_weights(dtype=job.planner.needs.dtype))
