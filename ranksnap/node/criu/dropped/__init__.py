"""Carries what CRIU drops, gets wrong or cannot open again, and leaves CRIU as it is.

There are three moments. `note` writes down, after a dump, what the image lacks. `edit` changes the image
ahead of a restore, and returns the repairs that can only be made to the restored processes. An image
without notes gets the edits and repairs that need none.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ranksnap.model.process import Process
from ranksnap.node.criu.dropped import (
    datagrams,
    eventfds,
    family,
    kernel_files,
    mapped_locks,
    options,
    terminals,
    tiles,
    timeouts,
    timers,
)
from ranksnap.node.criu.dropped.notes import Notes
from ranksnap.node.criu.dropped.plugin import Plugin
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.linux import processes

Repairs = Callable[[Sequence[Process]], Callable[[], None]]
"""It is given the ranks while they are still stopped. It returns what is left for when TCP is unlocked."""


def note(folder: Path, ranks: Sequence[Process], suspended: Sequence[timeouts.Timeout] = ()) -> None:
    """CRIU has exited, and the ranks are still stopped."""
    held = [(rank, fd, link) for rank in ranks for fd, link in processes.descriptors(rank.pid)]
    Notes(
        semaphores=tuple(eventfds.semaphores(held)),
        timerfds=tuple(timers.timerfds(held)),
        fired=tuple(fired for rank in ranks for fired in timers.fired(rank)),
        queues=tuple(datagrams.queues(held)),
        options=(*options.changed(held), *(timeout.option for timeout in suspended)),
        locks=tuple(found.note for found in mapped_locks.find(ranks) if found.note),
    ).write(folder)


def edit(images: CriuFolder, root: Path | None) -> Repairs:
    """`root` is the job's, and None for one that is yet to be made. The caller writes `images.files` back."""
    notes, plugin = Notes.read(images.folder), Plugin(images)
    repairs = [
        *timers.rearm_timerfds(images, notes.timerfds),
        *kernel_files.put_off_proc(images),
        *(kernel_files.put_off_cgroups(images, root) if root else ()),
        *datagrams.put_off_outside_peers(images),
        *(partial(datagrams.send_again, queue) for queue in notes.queues),
        *(partial(mapped_locks.take_again, lock) for lock in notes.locks),
        tiles.permit,
    ]
    terminals.edit(images, root)
    timers.edit(images, notes.fired)
    eventfds.edit(images, notes.semaphores, plugin)
    family.edit(images, plugin)
    plugin.write()

    def make(ranks: Sequence[Process]) -> Callable[[], None]:
        pids = {rank.job_pid: rank.pid for rank in ranks}
        for repair in repairs:
            repair(pids)
        return options.set_options(notes.options, pids)

    return make
