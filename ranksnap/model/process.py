"""A process of a job, as a node sees it."""

from ranksnap.model.record import Record


class Process(Record):
    node: str
    pid: int
    """In the keeper's PID namespace. It changes with a restore."""
    job_pid: int
    """In the job's PID namespace. It stays the same over a restore."""
    name: str
    rank: int | None = None
    """The launcher's number for it, where its environment has one."""

    def __str__(self) -> str:
        who = self.name if self.rank is None else f"rank {self.rank}"
        return f"{who} (pid {self.pid} on {self.node})"
