"""Copies a container's own files into an image: most while the job runs, and the rest in the pause."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ranksnap.model.errors import Refused
from ranksnap.model.record import Record
from ranksnap.node.job_files.archive import Archive, Carried
from ranksnap.node.job_files.description import bare, shown
from ranksnap.node.job_files.root import Found
from ranksnap.node.pods.own_files import LEAVE_OUT, Change, OwnFiles, Tree, attributes
from ranksnap.node.state.image import Image

EARLY, LATE, INDEX = "own-early", "own-late", "own.json"
_MOST_FILES = 500_000
_CLOCK_TICK_NS, _SECOND_NS = 20_000_000, 1_000_000_000


class Entry(Record):
    saved: Carried
    """Its path is from the top of its tree. A file with no mode has been removed."""
    early: bool = False
    """Which of the two archives has its bytes."""
    whole: bool = False
    """A folder that holds only what is listed."""
    twin: int | None = None
    """The place in the list of an earlier name of the same file."""
    attributes: tuple[tuple[str, str], ...] = ()
    """Names and values, in hexadecimal."""


class Index(Record):
    trees: dict[str, tuple[Entry, ...]]
    """Each folder comes before what is in it."""
    left_out: tuple[str, ...] = ()
    """In hexadecimal."""


def measure(own: OwnFiles) -> int:
    """Preflight. Returns their bytes."""
    sizes = {}
    for _, _, change in _changes(own):
        if change.found and stat.S_ISREG((now := change.found.stat).st_mode):
            sizes[now.st_dev, now.st_ino] = min(now.st_size, now.st_blocks * 512)
    return sum(sizes.values())


def _changes(own: OwnFiles) -> Iterator[tuple[str, Tree, Change]]:
    """A socket's file is left out: CRIU binds the job's again, and the others' are no use without them."""
    count, remedy = 0, f"or name its folder in {LEAVE_OUT}."
    try:
        for name in own.names():
            with own.tree(name) as tree:
                for change in tree.changes():
                    kind = stat.S_IFMT(change.found.stat.st_mode) if change.found else 0
                    if kind in (stat.S_IFCHR, stat.S_IFBLK):
                        path = shown(tree.name(change.path))
                        raise Refused(f"the container has made the device {path}. Remove it, {remedy}")
                    if (count := count + 1) > _MOST_FILES:
                        raise Refused(
                            f"the container has over {_MOST_FILES:,} files of its own. Keep them on a "
                            f"persistent volume, or name their folder in {LEAVE_OUT}."
                        )
                    if kind != stat.S_IFSOCK:
                        yield name, tree, change
    except OSError as error:
        path = shown(error.filename or "a file")[:200]
        raise Refused(
            f"{path} in the container cannot be read: {error.strerror}. Remove it, {remedy}"
        ) from None


def _state(found: Found) -> tuple[int, ...]:
    now = found.stat
    return now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns


def _keep(archive: Archive, own: OwnFiles, path: str, found: Found) -> Carried:
    now = found.stat
    file = bare(path, {"closed"}, now.st_size if stat.S_ISREG(now.st_mode) else 0)
    return archive.add(
        own.root, file.replace(mode=now.st_mode, uid=now.st_uid, modified=now.st_mtime_ns), found
    )


class Copy:
    """For one attempt."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._early: dict[tuple[int, ...], Carried] = {}

    def begin(self, own: OwnFiles, being_written: Callable[[], Iterable[str]]) -> int:
        """While the job runs. Copies the files whose next change will show in their times. Returns the bytes.

        It would not show where a write, or a page of a mapping, has already set them, nor for any mapping on
        tmpfs. So a file must have been at rest from before the look at what the job holds.
        """
        settled, busy = time.time_ns() - _CLOCK_TICK_NS, set()
        for path in being_written():
            with suppress(OSError), own.root.find(path) as found:
                busy.add(_state(found)[:2])
        with Archive(self._image, EARLY) as archive:
            archive.keep_only(())
            for _, tree, (path, file, _) in _changes(own):
                if not file or not stat.S_ISREG(file.stat.st_mode) or _state(file)[:2] in busy:
                    continue
                changed = file.stat.st_ctime_ns
                # Some file systems count whole seconds.
                if changed < settled and changed % _SECOND_NS and not tree.is_in_memory:
                    self._early[_state(file)] = _keep(archive, own, path, file)
        return sum(map(_stored, self._early.values()))

    def finish(self, own: OwnFiles) -> int:
        """With the job stopped. Returns the bytes that were still to be copied."""
        trees, late = dict[str, list[Entry]](), 0
        places: dict[tuple[str, int, int], int] = {}
        with Archive(self._image, LATE) as archive:
            archive.keep_only(())
            for name, _, (path, found, whole) in _changes(own):
                entries = trees.setdefault(name, [])
                if not found:
                    entries.append(Entry(saved=Carried(file=bare(path, {"closed"}), gid=0)))
                    continue
                now, is_folder = found.stat, stat.S_ISDIR(found.stat.st_mode)
                first = places.setdefault((name, now.st_dev, now.st_ino), len(entries))
                twin = None if is_folder or first == len(entries) else first
                if early := self._early.get(_state(found)):
                    named = bare(path, {"closed"})
                    saved = early.replace(file=early.file.replace(path=named.path, raw=named.raw))
                else:
                    saved = _keep(archive, own, path, found)
                    late += _stored(saved) if twin is None else 0
                extended = tuple((os.fsencode(k).hex(), v.hex()) for k, v in attributes(found).items())
                entries.append(
                    Entry(
                        saved=saved,
                        early=bool(early),
                        whole=whole and is_folder,
                        twin=twin,
                        attributes=extended,
                    )
                )
        used = {entry.saved.data for entries in trees.values() for entry in entries if entry.early}
        Archive(self._image, EARLY).keep_only(used)
        index = Index(
            trees={name: tuple(entries) for name, entries in trees.items()},
            left_out=tuple(os.fsencode(path).hex() for path in own.left_out),
        )
        (self._image.folder / INDEX).write_text(index.model_dump_json(exclude_defaults=True))
        return late


def _stored(saved: Carried) -> int:
    return sum(size for _, size in saved.extents)
