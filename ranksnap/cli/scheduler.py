"""A job's name, its size and this node's place in it, where Slurm or Kubernetes has said them."""

import os
import re

from ranksnap.model.errors import BadUsage
from ranksnap.model.names import MAX_NODES


def job_name() -> str:
    """By id, which a requeued job keeps. Slurm's own names are neither unique nor plain."""
    if (id := _number("SLURM_JOB_ID")) is None:
        raise BadUsage("name the job with --job. Only under Slurm is there a default.")
    return f"slurm-{id}"


def place(job: str | None, nodes: int | None, index: int | None) -> tuple[str, int, int | None]:
    """The options win over the environment. Outside `srun`, a batch script is on one node."""
    in_step = _number("SLURM_STEP_NUM_NODES") or 1
    if (tasks := _number("SLURM_STEP_NUM_TASKS") or in_step) > in_step:
        if job is None:
            raise BadUsage(
                f"srun started {tasks} tasks on {in_step} nodes, and a job has one `ranksnap run` on each. "
                "Use --ntasks-per-node=1, and let the command start the node's ranks."
            )
        in_step = 1
    size = nodes or in_step
    if size > MAX_NODES:
        raise BadUsage(f"a job has at most {MAX_NODES} nodes, not {size}.")
    if index is not None and index >= size:
        raise BadUsage(f"--node-index counts from 0, so it must be below the job's {size} nodes.")
    if index is None and size > 1:
        index = _number("SLURM_NODEID" if size == in_step else "JOB_COMPLETION_INDEX")
    # Several jobs can share one scheduler's numbering, which then says nothing about this one.
    return job_name() if job is None else job, size, index if index is None or index < size else None


def _number(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadUsage(f"{variable} must be a number, not {text[:40]!r}.")
    return int(text)
