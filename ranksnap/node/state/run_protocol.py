"""What `ranksnap run` says to the agent and to its keeper, and hears from them. Standard library only.

Either end may be of an earlier release, which tells messages apart by their keys. So these only ever
grow, and none may gain the key `error`, `exit` or `waiting`.
"""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, cast

from ranksnap.node.linux.wire import Failed, Frame


class PatternRequest(TypedDict):
    name: str
    ports: dict[str, str]
    shared: Sequence[str]


class WarmRequest(TypedDict):
    workload: str
    inputs: str
    identities: Sequence[str]


class LaunchRequest(TypedDict):
    """Anyone may send one, so the agent reads it as a `Launch`, which describes and checks the fields."""

    job: str
    size: int
    node: str | None
    detach: bool
    argv: list[str]
    env: dict[str, str]
    cwd: str
    includes: list[str]
    index: int | None
    others: Sequence[str]
    own_gpu_memory: str | None
    restore_wait: float | None
    periodic: dict[Literal["seconds", "keep"], int | None] | None
    pattern: NotRequired[PatternRequest]
    resumes: NotRequired[bool]
    warm: NotRequired[WarmRequest]


class StopRequest(TypedDict):
    """In a frame of the kind `STOP`. The agent reads it as a `Stop`."""

    job: str
    keeper: str


class TicketRequest(TypedDict):
    """In a frame of the kind `TICKET`, from any command that has no token."""

    refused: str
    """The last one, if a server no longer takes it."""


class Issued(TypedDict):
    secret: str
    api: str | None
    """Where the agent's own settings say that the server is."""


class Signal(TypedDict):
    """All that `run` sends its keeper."""

    signal: int
    unsaved: NotRequired[Literal[True]]
    """It asked for a checkpoint, which failed."""


class Waiting(TypedDict):
    kind: Literal["waiting"]
    note: str | None
    waiting: bool
    """While it is, nothing of the job runs here, and `run` can leave with nothing lost."""
    early: bool


class Started(TypedDict):
    """Unless the job is detached, it comes with the writing end of the job's standard input."""

    kind: Literal["started"]
    warning: str | None
    keeper: NotRequired[str]


class Ended(TypedDict):
    kind: Literal["ended"]
    exit: int
    reason: str


class Stopped(TypedDict):
    kind: Literal["done"]


Notice = Waiting | Started | Ended | Stopped | Failed


def notice(frame: Frame) -> Notice:
    older = {"error": "error", "exit": "ended", "waiting": "waiting", "warning": "started"}
    return cast(Notice, frame.tagged(older))
