"""The report of a trial, which a user can attach to a bug."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

from ranksnap.api.client import Client
from ranksnap.doctor.redaction import redact
from ranksnap.model.errors import RanksnapError
from ranksnap.model.job import NodeLog
from ranksnap.model.operation import Operation
from ranksnap.model.record import Record
from ranksnap.model.trial import Trial
from ranksnap.release import RUNNING

_LOG_LINES = 200


class Report(Record):
    """It holds no setting and no variable, and its job had none of the user's."""

    ok: bool
    version: str
    written: datetime
    trial: Trial
    operations: tuple[Operation, ...]
    logs: tuple[NodeLog, ...]
    """After a failure: the ends of CRIU's logs, and of the job's output."""

    @classmethod
    def of(cls, api: Client, trial: Trial, secrets: Iterable[str]) -> Self:
        operations, logs = list[Operation](), list[NodeLog]()
        with suppress(RanksnapError):  # the job may never have begun, or the server may be what failed
            operations += sorted(api.operations(trial.name), key=lambda operation: operation.requested)
            for operation in (o for o in operations if o.state in ("rolled_back", "failed")):
                logs += api.criu_logs(operation.id)
            if trial.state == "failed":
                logs += (log for log in api.logs(trial.name) if log.text)
        whole = cls(
            ok=trial.state == "passed",
            version=RUNNING.version,
            written=datetime.now(UTC),
            trial=trial,
            operations=tuple(operations),
            logs=tuple(log.replace(text="\n".join(log.text.splitlines()[-_LOG_LINES:])) for log in logs),
        )
        return cls.model_validate(redact(whole.model_dump(mode="json"), secrets))
