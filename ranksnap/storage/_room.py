"""Whether a checkpoint has a chance of being stored, judged before the job is paused.

A wrong refusal can cost a preempted job its work, and a wrong acceptance only costs a pause. So the
benefit of every doubt goes to the checkpoint.
"""

import asyncio
from contextlib import suppress

from ranksnap.model.errors import Refused, Unavailable
from ranksnap.storage import _layout
from ranksnap.storage._objects import Objects
from ranksnap.storage._retries import Away

_ANSWER_SECONDS = 3.0
_FIRST_SHARE, _LATER_SHARE = 1 / 8, 1 / 100
_MOST_DEMANDED = 256 << 20
"""Zeros, compression and sharing can make an image of any size this small."""


async def demand_room(objects: Objects, node: str, size: int, nodes: int, again: bool) -> tuple[str, ...]:
    free = None
    try:
        with suppress(Away, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                free = await objects.probe(_layout.probe(node))
    except Unavailable as error:
        raise Refused(f"{node} cannot store a checkpoint: {error}") from error
    if free is None or free >= size * nodes:
        return ()
    remedy = "Free some room there, or remove old checkpoints with `ranksnap rm`."
    if free < min(size * (_LATER_SHARE if again else _FIRST_SHARE), _MOST_DEMANDED):
        raise Refused(
            f"the store {objects.name} is full: it has {free >> 20:,} MiB free, "
            f"and {node} has {size >> 20:,} MiB to save. {remedy}"
        )
    return (f"the store {objects.name} has less room than the job has memory, and may fill up. {remedy}",)
