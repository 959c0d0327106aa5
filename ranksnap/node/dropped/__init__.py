"""Carries what CRIU drops, gets wrong or cannot open again, and leaves CRIU as it is.

There are three moments. `note` writes down, after a dump, what the image lacks. `edit` changes the image
ahead of a restore, and returns the repairs that can only be made to the restored processes. An image
without notes gets the edits and repairs that need none.
"""

from collections.abc import Sequence
from pathlib import Path

from ranksnap.model.process import Process
from ranksnap.node import processes
from ranksnap.node.criu_folder import CriuFolder
from ranksnap.node.dropped import eventfds, family, proc_files, sockets, tiles, timers
from ranksnap.node.dropped.notes import Notes, Repair
from ranksnap.node.dropped.plugin import Plugin

__all__ = ["Repair", "edit", "note"]


def note(folder: Path, ranks: Sequence[Process]) -> None:
    """CRIU has exited, and the ranks are still stopped."""
    held = [(rank, fd, link) for rank in ranks for fd, link in processes.descriptors(rank.pid)]
    Notes(
        semaphores=tuple(eventfds.semaphores(held)),
        timerfds=tuple(timers.timerfds(held)),
        fired=tuple(fired for rank in ranks for fired in timers.fired(rank)),
        options=tuple(sockets.options(held)),
    ).write(folder)


def edit(images: CriuFolder) -> list[Repair]:
    """The caller writes `images.files` back."""
    notes, plugin = Notes.read(images.folder), Plugin(images)
    repairs = [
        *timers.rearm_timerfds(images, notes.timerfds),
        *proc_files.put_off(images),
        *sockets.put_off_outside_peers(images),
        sockets.set_options(notes.options),
        tiles.permit,
    ]
    timers.edit(images, notes.fired)
    eventfds.edit(images, notes.semaphores, plugin)
    family.edit(images, plugin)
    plugin.write()
    return repairs
