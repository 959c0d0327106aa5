"""The one checkpoint that each key of a warm start may have."""

from sqlalchemy import select

from ranksnap.ledger import tables
from ranksnap.ledger.database import Database
from ranksnap.model.errors import Refused
from ranksnap.model.job import Job
from ranksnap.model.retention import StoredCheckpoint
from ranksnap.model.warm import Warm

_ASKED, _OPERATIONS, _CHECKPOINTS = tables.subjects.c, tables.operations.c, tables.checkpoints.c
_REQUESTS = (
    select(_OPERATIONS.id, _CHECKPOINTS.document)
    .select_from(tables.subjects)
    .join(tables.operations, (_OPERATIONS.job == _ASKED.job) & (_OPERATIONS.position == _ASKED.position))
    .outerjoin(tables.checkpoints, _CHECKPOINTS.id == _OPERATIONS.id)
    .where(_ASKED.kind == "warm")
    .order_by(_ASKED.position)
)


class WarmKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def checkpoint(self, key: str) -> StoredCheckpoint | None:
        rows = await self._database.rows(_REQUESTS.where(_ASKED.value == key, _CHECKPOINTS.id.is_not(None)))
        return StoredCheckpoint.model_validate_json(rows[0]["document"]) if rows else None

    async def demand_first(self, job: Job, warm: Warm, position: int) -> None:
        """For a request that is in the log at that position.

        It takes no lock. Positions are given out in the order of the commits, so of two requests the later
        always sees the earlier.
        """
        if [member.warm for member in job.live] != [warm]:
            raise Refused(f"job {job.name} does not run in container {warm.container[:12]} with that key.")
        stands = (_OPERATIONS.state == "running") | _CHECKPOINTS.id.is_not(None)
        if rows := await self._database.rows(
            _REQUESTS.where(_ASKED.value == warm.key, _ASKED.position < position, stands)
        ):
            raise Refused(f"{rows[0]['id']} is the checkpoint for the key {warm.key}, which gets only one.")
