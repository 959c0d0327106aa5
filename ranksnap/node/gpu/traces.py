"""What /proc shows of a process's use of CUDA, at no cost to it."""

import re

from ranksnap.model.process import Process
from ranksnap.node.linux import processes

_LIBCUDA = re.compile(r"/libcuda\.so[.\d]*( \(deleted\))?$")
# The driver's own mapping of that device lies in the low addresses that it reserves.
_MANAGED_FROM = 1 << 44


def stopped(process: Process) -> bool:
    """The driver's calls are served by a thread of the target, so they would wait for ever."""
    return processes.state(process.pid) in "Tt"


def loads_cuda(process: Process) -> bool:
    return any(_LIBCUDA.search(mapping.name) for mapping in processes.mappings(process.pid, "/libcuda.so"))


def unsavable_memory(process: Process) -> str | None:
    """Memory that makes the driver's checkpoint call fail, and may leave the process broken."""
    mapped = list(processes.mappings(process.pid, " /dev/"))
    if any(mapping.name == "/dev/nvidia-uvm" and mapping.start >= _MANAGED_FROM for mapping in mapped):
        return "managed memory"
    return "CUDA IPC handles" if any(m.name.startswith("/dev/shm/cuda.shm.") for m in mapped) else None


def has_driver_thread(process: Process) -> bool:
    """A process has one from `cuInit` on. Its forked children, such as a data loader's workers, have none."""
    pid = process.pid
    return any(processes.read(pid, f"task/{tid}/comm").startswith(b"cuda") for tid in processes.threads(pid))


def holds_a_gpu(process: Process) -> bool:
    """A checkpointed process has closed the devices."""
    opened = (link for _, link in processes.descriptors(process.pid))
    return any(link.startswith("/dev/nvidia") for link in opened) and has_driver_thread(process)
