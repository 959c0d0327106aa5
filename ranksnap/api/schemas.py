"""The bodies and limits of the API, shared by its server and its client."""

from typing import Annotated

from pydantic import ConfigDict, Field, field_validator

from ranksnap.model.access import Role, Scope
from ranksnap.model.audit import Moment
from ranksnap.model.errors import BadUsage, NotFound, Refused, Unavailable
from ranksnap.model.ids import Name, OperationId
from ranksnap.model.includes import Includes
from ranksnap.model.operation import Operation
from ranksnap.model.record import Record
from ranksnap.model.replica import Ports
from ranksnap.model.trial import GPU_MIB, MOST_NODES, GpuMib
from ranksnap.model.warm import Warm

MAX_BODY_BYTES = 256 * 1024
MAX_PAGE = 1000
PROBLEM = "application/problem+json"
STATUSES = {BadUsage: 422, NotFound: 404, Refused: 409, Unavailable: 503}
"""How an error crosses HTTP. Any other is a 500."""

_Gpu = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
_Mark = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{0,64}$")]
_Owner = Annotated[str, Field(pattern=r"^[^\x00-\x20\x7f]{1,256}$")]
_Pause = Annotated[float, Field(gt=0, le=86_400, allow_inf_nan=False)]


class _Body(Record):
    # A misspelt `stop` or `dry_run` must not pass for its default.
    model_config = ConfigDict(extra="forbid", defer_build=False)


class NewCheckpoint(_Body):
    stop: bool = False
    dry_run: bool = False
    files_only: bool = False
    max_pause_seconds: _Pause | None = None
    includes: Includes = ()
    warm: Warm | None = None


class NewRestore(_Body):
    checkpoint: OperationId | None = None
    node_map: dict[Name, Name] = Field(default_factory=dict)
    gpu_map: dict[_Gpu, _Gpu] = Field(default_factory=dict)


class NewVerification(NewRestore):
    """What a restore would be asked for."""


class NewReplica(NewRestore):
    name: Name
    ports: Ports = Field(default_factory=dict)
    shared: Includes = ()


class NewMigration(_Body):
    node_map: dict[Name, Name] = Field(min_length=1)
    dry_run: bool = False
    gpu_map: dict[_Gpu, _Gpu] = Field(default_factory=dict)
    max_pause_seconds: _Pause | None = None
    includes: Includes = ()


class NewKill(_Body):
    force: bool = False


class NewLogRead(_Body):
    after: dict[_Mark, _Mark] = Field(default_factory=dict)


class NewTrial(_Body):
    nodes: tuple[Name, ...] = Field(min_length=1, max_length=MOST_NODES)
    gpu_mib: GpuMib = GPU_MIB

    @field_validator("nodes")
    @classmethod
    def _differ(cls, nodes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(nodes)) < len(nodes):
            raise ValueError("a node is named twice")
        return nodes


class NewImport(_Body):
    name: Name
    owner: _Owner


class StagedImport(_Body):
    owner: _Owner
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """Of the manifest that the command has put in the store."""


class NewToken(Scope, _Body):
    model_config = _Body.model_config

    name: Name
    role: Role
    expires: Moment | None = None


class LinkedOperation(Operation):
    temporal_ui: str | None = None
    """The page of its workflow."""


class Health(Record):
    status: str = "ready"


class Problem(Record):
    """An error, as RFC 9457 lays it out."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
