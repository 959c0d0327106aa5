"""Who may do what through the API, and to whose jobs."""

import hashlib
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from ranksnap.model import names
from ranksnap.model.pod import CONTAINER, user_of
from ranksnap.model.record import Record

Role = Literal["reader", "operator", "admin"]
"""Each may do all that the one before it may."""

TICKET_PREFIX = "rst_"
TICKET_SECONDS = 600


def secret_digest(secret: str) -> str:
    """A fast hash is enough, since a secret that we make has 256 random bits."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()


class Scope(Record):
    """The jobs that a caller reaches, and until when. A job must meet every limit that is set."""

    owner: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,256}$")] | None = None
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")] | None = None
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$")] | None = None
    expires: datetime | None = None

    @property
    def limited(self) -> bool:
        return bool(self.owner or self.namespace or self.prefix)

    @property
    def limits(self) -> str:
        """In words, and empty if there are none."""
        named = {"owner": self.owner, "namespace": self.namespace, "prefix": self.prefix}
        return ", ".join(f"{limit} {value}" for limit, value in named.items() if value)

    @property
    def prefixes(self) -> list[str]:
        """What the name of each of its jobs begins with."""
        return [prefix for prefix in (self.prefix, self.namespace and f"{self.namespace}.") if prefix]

    def has_expired(self, now: datetime) -> bool:
        return self.expires is not None and self.expires <= now

    def covers(self, job: str, owner: str) -> bool:
        """`ledger/view.py` says the same in SQL."""
        # Any user of a node can give a job a name that looks like a pod's.
        of_pods = not self.namespace or owner == user_of(self.namespace) or owner.startswith(CONTAINER)
        named = all(names.short(job).startswith(prefix) for prefix in self.prefixes)
        return named and self.owner in (None, owner) and of_pods

    def includes(self, other: "Scope") -> bool:
        """Whether it reaches all that the other does, and for as long."""
        return (
            self.owner in (None, other.owner)
            and self.namespace in (None, other.namespace)
            and (other.prefix or "").startswith(self.prefix or "")
            and (self.expires is None or (other.expires is not None and other.expires <= self.expires))
        )

    def scope(self) -> dict[str, Any]:
        """These fields alone, of a record that has more."""
        return {name: getattr(self, name) for name in Scope.model_fields}


class Token(Scope):
    name: str
    """The actor of the events that its requests cause."""
    role: Role
    created: datetime

    def allows(self, role: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(role)


class IssuedToken(Token):
    secret: str
    """Shown once. The ledger keeps only its digest."""


class Visitor(Record):
    """Who has called an agent's socket, by the kernel's word."""

    user: str
    node: str
    groups: tuple[int, ...] | None
    """None for the node's root, who may have any."""


class Ticket(Token):
    """What stands in for a token, for some minutes, when a node's user has none."""

    visitor: Visitor


def ticket_id(digest: str) -> str:
    """Of the workflow that has it as its result. Every id that a job's name goes into has a slash."""
    return f"ticket:{digest}"
