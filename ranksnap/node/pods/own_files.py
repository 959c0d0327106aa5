"""A container's own files: what it has changed in its root, and all that is in its emptyDirs.

They are the pod's alone, and may belong to any of its users, so they are reached with root's rights. The pod
can rearrange them at any moment. So each path is resolved from the top of its mount, through no symbolic
link and onto no other mount, and cannot lead to a file that is not the pod's.

The overlay's upper layer only says which names have changed. What is at a name is read from the root as the
container sees it, and is put back the same way. So how an overlay records a change does not matter.
"""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import Refused
from ranksnap.model.host import Owner
from ranksnap.model.pod import Pod, PodUse
from ranksnap.node.job_files.description import shown
from ranksnap.node.job_files.root import Found, JobRoot, is_within
from ranksnap.node.linux import mounts, syscalls

LEAVE_OUT = "RANKSNAP_LEAVE_OUT"
ROOT = "/"

_NEVER = ("/dev", "/proc", "/sys")
_TMPFS = 0x01021994
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_HIDING = {f"{space}.overlay.{mark}" for space in ("trusted", "user") for mark in ("opaque", "redirect")}
"""A folder with one of these does not show what the image has at its path."""


class Change(NamedTuple):
    path: str
    """From the top of its tree, which is `.` itself."""
    found: Found | None
    """None if it has been removed."""
    whole: bool = False
    """A folder that holds only what is listed after it."""


class Tree(NamedTuple):
    """The root, or one volume."""

    root: JobRoot
    top: Found
    point: str
    left_out: Sequence[str]
    layer: Found | None = None

    def find(self, path: str) -> Found:
        """Fails with EXDEV at a mount."""
        return self.root.find(path, self.top)

    def name(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.point, path))

    def leaves_out(self, path: str) -> bool:
        return bool(self.left_out) and is_within(self.name(path), self.left_out)

    @property
    def is_in_memory(self) -> bool:
        return syscalls.file_system_type((self.layer or self.top).fd) == _TMPFS

    def changes(self) -> Iterator[Change]:
        """A folder comes before what is in it. Each file is open until the next is asked for."""
        waiting = [(".", self.layer is None)]
        while waiting:
            path, whole = waiting.pop()
            if self.leaves_out(path):
                continue
            try:
                found = self.find(path)
            except OSError as error:
                if error.errno not in (*_GONE, errno.EXDEV):
                    raise OSError(error.errno, error.strerror, self.name(path)) from None
                if error.errno == errno.ENOENT and not whole:
                    yield Change(path, None)
                continue
            with found:
                names: list[str] = []
                if stat.S_ISDIR(found.stat.st_mode):
                    names, whole = self._inside(path, found, whole)
                yield Change(path, found, whole)
            waiting += ((joined(path, name), whole) for name in sorted(names, reverse=True))

    def _inside(self, path: str, found: Found, whole: bool) -> tuple[list[str], bool]:
        try:
            if not whole:
                with self.root.find(path, self.layer) as upper:
                    if not _HIDING.intersection(os.listxattr(upper.name)):
                        return os.listdir(upper.name), False
            return os.listdir(found.name), True
        except OSError as error:  # in a job that is still running
            if error.errno not in _GONE:
                raise
            return [], False


def joined(path: str, name: str) -> str:
    return name if path == "." else f"{path}/{name}"


def left_out_by(env: Mapping[str, str]) -> list[str]:
    """`env` is bytes, decoded as Latin-1."""
    paths = list(filter(None, os.fsdecode(env.get(LEAVE_OUT, "").encode("latin-1")).split(":")))
    if relative := [path for path in paths if not path.startswith("/")]:
        raise Refused(f"{LEAVE_OUT} has {shown(relative[0])!r}. Give absolute paths, with colons between.")
    return paths


class OwnFiles:
    def __init__(self, pod: Pod, init: int, left_out: Sequence[str]) -> None:
        """Among the mounts of the job's `init`."""
        ours = syscalls.own_rights()
        self.root = JobRoot(Path(f"/proc/{init}/root"), Owner(**ours._asdict()))
        self._pod = pod
        self._mounts = {mount.point: mount for mount in mounts.table(init)}
        self.left_out = [self.root.resolve(path).rstrip("/") for path in left_out]
        points = {volume: self.root.resolve(volume) for volume in pod.volumes}
        self._points = {v: at for v, at in points.items() if not is_within(at, [*_NEVER, *self.left_out])}

    def use(self, size: int) -> PodUse:
        pod = self._pod
        return PodUse(
            namespace=pod.namespace,
            image=pod.image,
            image_name=pod.image_name,
            volumes=tuple(self._points),
            bytes=size,
        )

    def brings(self, path: str) -> bool:
        """Whether the next pod will have that file as it is, from its image or from the checkpoint."""
        if is_within(path, self.left_out):
            return False
        while path not in self._mounts and path != ROOT:
            path = os.path.dirname(path)
        return path == ROOT or path in self._points.values()

    def names(self) -> list[str]:
        """Of the trees that can have changed."""
        root = self._mounts[ROOT]
        fixed = "ro" in (*root.options, *root.file_system_options) or "" in self.left_out
        return [*([] if fixed else [ROOT]), *self._points]

    @contextmanager
    def tree(self, name: str) -> Iterator[Tree]:
        with ExitStack() as stack:
            point = self.root.resolve(name)
            top = stack.enter_context(self.root.find(point))
            if name == ROOT:
                yield Tree(self.root, top, point, self.left_out, stack.enter_context(self._layer()))
                return
            # The pod can move a mount point's folder away, and lead its name to a volume that others share.
            source = self._pod.volumes.get(name)
            if not (
                source and stat.S_ISDIR(top.stat.st_mode) and os.path.samestat(top.stat, os.stat(source))
            ):
                raise Refused(
                    f"{name} is not the folder of the emptyDir that the pod mounts there. Put it back, or "
                    f"name it in {LEAVE_OUT}."
                )
            yield Tree(self.root, top, point, self.left_out)

    def _layer(self) -> Found:
        """The runtime mounted the root, so this is a path of the node's, and not of the pod's choosing."""
        root = self._mounts[ROOT]
        options = dict(option.partition("=")[::2] for option in root.file_system_options)
        if root.kind != "overlay" or "upperdir" not in options:
            raise Refused(
                f"the container's root is on {root.kind}, which does not tell what has been written. "
                "Use the runtime's overlay snapshotter, or set readOnlyRootFilesystem."
            )
        return Found(os.open(options["upperdir"], os.O_PATH | os.O_DIRECTORY))


def attributes(found: Found) -> dict[str, bytes]:
    """Extended ones, but for those that the node sets, and no process of a pod can."""
    own = {}
    with suppress(OSError):  # the file system has none
        for name in os.listxattr(found.name):
            if name.startswith(("user.", "system.posix_acl_")) or name == "security.capability":
                own[name] = os.getxattr(found.name, name)
    return own


def misfits(saved: PodUse, pod: Pod | None) -> Iterator[str]:
    """Why a saved job cannot come back in that pod."""
    if not pod or pod.namespace != saved.namespace:
        yield f"the job ran in a pod of the namespace {saved.namespace}. Restore it in one."
    elif pod.image != saved.image:
        yield (
            f"the job ran in the image {_image(saved)}, and pod {pod.name} has {_image(pod)}. "
            "Give the pod the first, or the job another name."
        )
    elif missing := [volume for volume in saved.volumes if volume not in pod.volumes]:
        yield (
            f"the job had an emptyDir at {', '.join(missing)}, and pod {pod.name} has none there that it can "
            "write. Mount one."
        )


def _image(of: Pod | PodUse) -> str:
    return f"{of.image_name} ({of.image[:19]})".lstrip()
