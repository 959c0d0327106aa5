"""The timers of NCCL and PyTorch that a pause can set off, and that a variable governs."""

from collections.abc import Iterator, Mapping, Sequence

from ranksnap.model.process import Process
from ranksnap.node.linux import processes

_RAS = "NCCL_RAS_ENABLE"
_HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
_MONITORING = "TORCH_NCCL_ENABLE_MONITORING"

DEFAULTS = {
    # RAS connects to a rank that is silent for 5 s, and a connection that nobody accepts cannot be saved.
    _RAS: "0",
    # PyTorch aborts if its watchdog has stood still for this long, as at the gate. Its default is 480.
    _HEARTBEAT: "3600",
}


def dangers(variables: Mapping[str, str]) -> Iterator[str]:
    if variables.get(_RAS, "").strip() == "1":
        yield (
            f"{_RAS}=1 can make a checkpoint roll back, because NCCL then connects to ranks that are paused. "
            "Start the job without it."
        )
    seconds = variables.get(_HEARTBEAT, "").strip()
    monitored = variables.get(_MONITORING, "").lower() not in ("0", "n", "no", "f", "false")
    if monitored and seconds.isdecimal() and len(seconds) < 10 and int(seconds) < int(DEFAULTS[_HEARTBEAT]):
        yield (
            f"{_HEARTBEAT}={seconds} lets PyTorch abort the job after a pause of that many seconds, such as "
            "a long --stop that is rolled back. Start the job without it, or with more than any pause takes."
        )


def warnings(nccl_ranks: Sequence[Process]) -> list[str]:
    return list(
        dict.fromkeys(text for rank in nccl_ranks for text in dangers(processes.environment(rank.pid)))
    )
