"""Who may have a GPU's free memory during a checkpoint: its holder, and ranks that renew their blocks."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ranksnap.model.errors import Refused
from ranksnap.model.process import Process
from ranksnap.node.gpu import host_memory
from ranksnap.node.gpu.blocks import Block, Index
from ranksnap.node.gpu.driver import Inventory
from ranksnap.node.gpu.holders import CONTEXT_BYTES


def demand_room_to_renew(index: Index, found: Inventory, processes: Sequence[Process]) -> None:
    """Otherwise the block would stay an import, which the NIC may refuse when it is too late to go back."""
    free, pids = {gpu.uuid: gpu.free for gpu in found.gpus}, {p.job_pid: p.pid for p in processes}
    large = [block for block in index.blocks if block.renews and block.size > free.get(block.gpu, 0)]
    creators = {block.members[0].job_pid for block in large}
    for block in large:
        if block.size > host_memory.spare(pids[block.members[0].job_pid]) // len(creators):
            raise Refused(
                f"the job has an allocation of {mib(block.size)} on {block.gpu} that must be made anew for "
                "the NIC. Neither the GPU nor the job's host memory has room for a copy. Give it more memory."
            )


def unshared(found: Inventory, processes: Sequence[Process]) -> set[str]:
    """The GPUs that no other process uses. Only on those may a holder's stash take the free memory."""
    pids = {process.pid for process in processes}
    return {gpu.uuid for gpu in found.gpus if gpu.users.keys() <= pids}


def margin(blocks: Iterable[Block]) -> int:
    """How much of their GPU's free memory a stash must leave. Each rank renews one block at a time."""
    renewals = Counter[int]()
    for block in (block for block in blocks if block.renews):
        renewals[block.members[0].job_pid] = max(renewals[block.members[0].job_pid], block.size)
    return CONTEXT_BYTES + renewals.total()


def mib(size: int) -> str:
    return f"{size >> 20:,} MiB"
