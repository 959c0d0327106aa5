"""Who may do what through the API."""

from datetime import datetime
from typing import Literal, get_args

from ranksnap.model.record import Record

Role = Literal["reader", "operator", "admin"]
"""Each may do all that the one before it may."""


class Token(Record):
    name: str
    """The actor of the events that its requests cause."""
    role: Role
    created: datetime

    def allows(self, role: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(role)


class IssuedToken(Token):
    secret: str
    """Shown once. The ledger keeps only its digest."""
