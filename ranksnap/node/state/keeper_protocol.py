"""What the agent and a keeper say to each other. A keeper outlives agents, so these only ever grow."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue

from ranksnap.model import steps
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import Fault, RanksnapError, Unsupported
from ranksnap.model.host import Host
from ranksnap.model.ids import Name
from ranksnap.model.job import Periodic
from ranksnap.model.process import Process
from ranksnap.model.rdma import RdmaDevice
from ranksnap.model.record import Record
from ranksnap.model.replica import Pattern
from ranksnap.model.step import R, Step
from ranksnap.model.steps import Done, IdTables, Nothing, Placement
from ranksnap.model.warm import WarmAsk
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.job_folder import Stay

Bytes = Annotated[str, Field(pattern=r"^[\x01-\xff]*$")]
"""Bytes decoded as Latin-1, since arguments and variables need not be UTF-8."""


class Launch(Record):
    """What `ranksnap run` asks for."""

    job: str
    size: int
    node: str | None = None
    """Another node than the caller's, on which the command then runs detached."""
    detach: bool
    argv: tuple[Bytes, ...] = Field(min_length=1)
    env: dict[Bytes, Bytes]
    cwd: Bytes
    includes: tuple[Annotated[str, Field(pattern=r"^/[^\x00]")], ...] = ()
    index: int | None = Field(default=None, ge=0)
    periodic: Periodic | None = None
    own_gpu_memory: bool | None = None
    """By default, as the agent's setting says."""
    restore_wait: float | None = Field(default=None, gt=0, le=86_400)
    """Set by `--restore`: for how many seconds it waits for the services and for the other nodes."""
    others: tuple[Name, ...] = ()
    """For `mpirun --restore`: the job's other nodes."""
    pattern: Pattern | None = None
    """Set by `--from`, which waits as `--restore` does."""
    resumes: bool = True
    """False for `--from` without `--restore`."""
    warm: WarmAsk | None = None


class Stop(Record):
    """What `ranksnap run` asks for on a signal. The keeper's id is the one that it was told at its start."""

    job: str
    keeper: str = Field(pattern=r"^[0-9a-f]{16}$")


class TicketOrder(Record):
    refused: str = ""


class RemoteLaunch(Record):
    launch: Launch
    caller: Caller


class Orders(Record):
    """What a keeper is started with: a command to start, or a restore to wait for.

    With both, the restored job takes the place of the command.
    """

    stay: Stay
    listener: int
    gpu_call_seconds: float
    launch: Launch | None = None
    caller: Caller | None = None
    handle: int | None = None
    """The connection from `ranksnap run`."""
    warning: str | None = None
    restore: Attempt | None = None


class RehearsalOrders(Record):
    """What the process of a rehearsal is started with."""

    image: Path
    placement: Placement | None
    log: Path
    asker: int = -1
    """Where it writes its `Reply`. When the other end is shut, the rehearsal is no longer wanted."""


class Request(Record):
    verb: str
    attempt: Attempt | None = None
    argument: JsonValue = None


class UndoOrder(Record):
    step: str
    tables: IdTables


class FillOrder(Record):
    gpu_map: dict[str, str]
    remainder: int
    """The GPU memory that the driver will restore."""
    feed: Path | None
    """The agent's socket, from which the holders get their pages. Without it, they read the image's files."""


class LeaseState(Record):
    held: bool


class Census(Record):
    processes: tuple[Process, ...] = ()
    devices: tuple[RdmaDevice, ...] = ()
    network: int | None = None
    """A process in the job's network namespace, unless that is the node's."""


class Reply(Record):
    result: JsonValue = None
    error: str | None = None
    kind: str = "StepError"
    """With `error`, a `Fault`."""
    protocol: int = 1

    @classmethod
    def of(cls, outcome: Record | RanksnapError) -> "Reply":
        if isinstance(outcome, Record):
            return cls(result=outcome.model_dump(mode="json"), protocol=steps.PROTOCOL)
        code, message = Fault.of(outcome)
        return cls(error=message, kind=code, protocol=steps.PROTOCOL)

    def unwrap(self, step: Step[Any, R]) -> R:
        if self.error is None:
            return step.result.model_validate(self.result)
        # The first release's keepers have no code for a step that they do not know.
        raise Unsupported(self.error) if self.protocol < step.since else Fault(self.kind, self.error).error()


# What an agent asks beside the steps of the table
INSPECT = Step(steps.PREFLIGHT.name, Host, steps.Surveyed, leased=False)
"""The keeper's part of `preflight`."""
CONFIRM = Step("confirm", Nothing, Done)
RENEW = Step("renew", Nothing, LeaseState)
UNDO = Step("undo", UndoOrder, steps.Revived)
WAIT = Step("wait", Nothing, steps.Presence)
CENSUS = Step("census", Nothing, Census)
TELL = Step("tell", Done, Done, since=2)
FILL = Step("fill", FillOrder, Done, since=2)
"""Starts a restore's holders, in place of any before them. Of the image it needs only the GPUs' maps."""
AWAIT_FILL = Step("await-fill", Nothing, Done, since=2)

BY_VERB: dict[str, Step[Any, Any]] = {
    row.verb: row for row in (*steps.BY_NAME.values(), *vars().values()) if isinstance(row, Step)
}
