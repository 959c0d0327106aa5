"""The custom resources, as the chart's `crds/` folder defines them."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from ranksnap.model.names import check_name
from ranksnap.model.record import Record

GROUP = "ranksnap.io"
VERSION = "v1alpha1"
Kind = Literal["Checkpoint", "Restore"]


def job_name(namespace: str, name: str) -> str:
    """A namespace's name has no dot, so no `name` leads to a job of another namespace."""
    return check_name(f"{namespace}.{name}", "job name")


class Document(Record):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Metadata(Document):
    namespace: str
    name: str
    uid: str
    resource_version: str
    generation: int = 1


class Spec(Document):
    """The fields of both kinds. The API server admits only those of the resource's own."""

    job: str
    stop: bool = False
    dry_run: bool = False
    max_pause_seconds: float | None = None
    checkpoint: str | None = None
    node_map: dict[str, str] = Field(default_factory=dict)
    gpu_map: dict[str, str] = Field(default_factory=dict)
    replica: str | None = Field(default=None, alias="as")
    ports: dict[str, int] = Field(default_factory=dict)
    share: tuple[str, ...] = ()


class Condition(Document):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int | None = None


class Status(Document):
    phase: Literal["Pending", "Running", "Succeeded", "Refused", "RolledBack", "Failed"] = "Pending"
    operation: str | None = None
    dry_run: bool | None = None
    checkpoint: str | None = None
    rehearsed: bool | None = None
    step: str | None = None
    pause_seconds: float | None = None
    stored_bytes: int | None = None
    bandwidth: str | None = None
    warnings: tuple[str, ...] | None = None
    conditions: tuple[Condition, ...] = ()

    @property
    def ended(self) -> bool:
        return self.phase not in ("Pending", "Running")


class Resource(Document):
    kind: Kind
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    @property
    def job(self) -> str:
        return job_name(self.metadata.namespace, self.spec.job)

    @property
    def reference(self) -> dict[str, str]:
        """By which an event names it."""
        identity = self.metadata.model_dump(include={"namespace", "name", "uid"})
        return {"apiVersion": f"{GROUP}/{VERSION}", "kind": self.kind, **identity}

    def __str__(self) -> str:
        return f"{self.kind} {self.metadata.namespace}/{self.metadata.name}"
