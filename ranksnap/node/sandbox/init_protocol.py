"""What a keeper and its job's init say to each other. Standard library only.

After an upgrade, a fork server of the old release starts the new init. So these only ever grow.
"""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, cast

from ranksnap.node.linux.wire import Failed, Frame

LEADER = 2
"""The id of the job's first process, which starts its command."""

Deed = Literal["made", "used", "opened to write"]
"""What the job did to a path."""


class Setup(TypedDict):
    """The first frame. It comes with the caller's mount namespace and root, unless they are the keeper's."""

    container: bool
    root: NotRequired[str | None]
    chooser: NotRequired[tuple[int, int, Sequence[int]] | None]
    """The user, group and groups of a caller who can choose those mounts."""


class User(TypedDict):
    """What init reads of a `Caller`."""

    pid: int | None
    uid: int
    gid: int
    groups: Sequence[int]
    cgroups: Sequence[str]
    limits: Sequence[Sequence[int]]
    cpus: Sequence[int]
    nice: int
    umask: int
    no_new_privileges: bool
    capabilities: int
    oom_score_adj: NotRequired[int | None]


class Spawn(TypedDict):
    """It comes with the three standard streams, and then the `cgroup.procs` file of each cgroup to join."""

    verb: Literal["start", "run"]
    caller: User
    filters: list[str]
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str


class BeforeRestore(TypedDict):
    verb: Literal["before restore"]
    pids: list[int]


class HideDevices(TypedDict):
    verb: Literal["hide devices"]
    paths: list[str]


class Watch(TypedDict):
    """It comes with a descriptor on that mount."""

    verb: Literal["watch"]
    path: str
    temporary: bool
    late: bool


class Saved(TypedDict):
    verb: Literal["saved"]
    stamp: tuple[str, int, str, bool]
    paths: Sequence[str]
    adopted: Sequence[tuple[str, str, Deed]]
    """Carries the record over a restore. Each is a folder's key in hexadecimal, a name and a deed."""


class Plain(TypedDict):
    verb: Literal["forbid links", "after restore", "list", "catch up"]


class Done(TypedDict):
    kind: Literal["done"]
    code: NotRequired[int]
    """In answer to all that an earlier release can order."""
    whole: NotRequired[bool]
    """For `watch`: whether the record of that file system covers all of the job's life."""
    names: NotRequired[dict[str, Deed]]
    """For `list`."""


class Exited(TypedDict):
    """No answer: it is sent when the leader ends."""

    kind: Literal["exit"]
    exit: int


Order = Spawn | BeforeRestore | HideDevices | Watch | Saved | Plain
Answer = Done | Failed


def report(frame: Frame) -> Answer | Exited:
    return cast(Answer | Exited, frame.tagged({"error": "error", "exit": "exit"}))
