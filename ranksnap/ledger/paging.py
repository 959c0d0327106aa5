"""Pages of rows. A query asks for one row more than the limit, which tells whether there is a next page."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import RowMapping

from ranksnap.model.audit import Page

_Item = TypeVar("_Item")


def page(
    rows: Sequence[RowMapping], limit: int, read: Callable[[RowMapping], _Item], cursor: str = "position"
) -> Page[_Item]:
    more = len(rows) > limit
    return Page(items=tuple(map(read, rows[:limit])), next=str(rows[limit - 1][cursor]) if more else None)
