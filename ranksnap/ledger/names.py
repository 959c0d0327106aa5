"""Which job a name means, where several owners use it.

The first owner of `train` keeps the stream `train`, and any other has the stream `train@OWNER`.
"""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, func, literal_column, select

from ranksnap.ledger import tables
from ranksnap.ledger.database import Database, matching
from ranksnap.model import names
from ranksnap.model.errors import Refused
from ranksnap.model.job import Job
from ranksnap.model.pod import inherits

_MOST_NAMED = 8


class Names:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def of(self, name: str, owner: str) -> str:
        """The stream in which the owner's job of that name is, or is to be, recorded."""
        short, own = names.short(name), names.qualified(name, owner)
        jobs = await self._jobs(tables.jobs.c.job.in_([short, own]))
        if held := [job for job in jobs if job.name == own or inherits(owner, job.owner, short)]:
            return _foremost(held).name
        awaited = await self._database.rows(matching(tables.policies, job=own))
        return own if awaited or any(job.members for job in jobs) else short

    async def meant(self, name: str, among: ColumnElement[bool]) -> Job | None:
        """`NAME@OWNER` is that owner's. A bare name is the job that is in use, or else the latest."""
        short, _, owner = name.partition("@")
        jobs = await self._jobs(_short_name() == short, among)
        if owner:
            jobs = [j for j in jobs if name in (j.name, j.address) or inherits(owner, j.owner, short)]
        elif len(rivals := sorted({job.address for job in jobs if job.in_use})) > 1:
            listed = ", ".join(rivals[:_MOST_NAMED]) + (", ..." if rivals[_MOST_NAMED:] else "")
            raise Refused(
                f"{len(rivals)} owners have a job named {short}, so nothing was done. "
                f"Say which you mean: {listed}."
            )
        return _foremost(jobs) if jobs else None

    async def _jobs(self, *conditions: ColumnElement[bool]) -> list[Job]:
        rows = await self._database.rows(select(tables.jobs.c.document).where(*conditions))
        return [Job.model_validate_json(row["document"]) for row in rows]


def _short_name() -> ColumnElement[str]:
    """With no parameter, or its index would not be used."""
    return func.split_part(tables.jobs.c.job, literal_column("'@'"), literal_column("1"))


def _foremost(jobs: Iterable[Job]) -> Job:
    return max(jobs, key=lambda job: (bool(job.live), job.in_use, job.updated))
