"""The join of a job that started while the services were away, and whose name may be taken by now.

Such a job runs on. It is no member of the job that has its name, so no operation reaches it, and the
report of its end changes nothing for the other. It joins once that one is over for good.
"""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime

from ranksnap.model.errors import RanksnapError, Refused, Unavailable
from ranksnap.model.events import NewEvent
from ranksnap.model.job import Member
from ranksnap.model.steps import Done
from ranksnap.model.triggers import Arrival
from ranksnap.node.agent import keepers
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.linux import wire
from ranksnap.node.state.job_folder import JobFolder, Stay
from ranksnap.node.state.keeper_protocol import TELL

log = logging.getLogger(__name__)

_LONGEST_REST_SECONDS = 10.0
_NODES_A_SECOND = 4
"""Each try is a workflow, so the nodes of a large job try less often."""
_TELL_SECONDS = 5.0


async def join(uplink: Uplink, stay: Stay, arrival: NewEvent) -> None:
    """Returns once the stay has joined, or has ended without."""
    folder, rest = JobFolder.of(stay.keeper), 1.0
    mark = folder.refused
    refused = mark.exists()
    # One that has ended must not take the name after all, or the other's next `run --restore` starts afresh.
    while not refused or _runs(folder):
        try:
            if refused:
                await _demand_name_given_up(uplink, stay)
            event = arrival.replace(time=datetime.now(UTC)) if refused else arrival
            folder.rename(await uplink.report(event.replace(may_rename="@" not in event.job)))
        except (Refused, Unavailable) as cause:
            if not refused:
                refused = True
                with suppress(OSError):
                    mark.touch()
                problem = (
                    f"job {stay.job} runs on {stay.node}, but cannot be checkpointed until its name is free"
                )
                await _tell(stay, f"{problem}: {cause}")
        else:
            if refused:
                with suppress(OSError):
                    mark.unlink()
                await _tell(stay, f"job {stay.job} has joined on {stay.node}, and can be checkpointed now.")
            return
        await asyncio.sleep(rest)
        rest = min(2 * rest, max(_LONGEST_REST_SECONDS, stay.size / _NODES_A_SECOND))


async def _demand_name_given_up(uplink: Uplink, stay: Stay) -> None:
    """A job that has been stopped with a checkpoint is coming back, and needs its name for that."""
    member = Member(node=stay.node, keeper=stay.keeper, user=stay.user)
    choice = await uplink.choose(Arrival(job=stay.job, size=stay.size, member=member))
    if choice.obstacle or choice.checkpoint:
        raise Refused(f"another job has the name {stay.job}")


def _runs(folder: JobFolder) -> bool:
    try:
        wire.connect(folder.socket).close()
    except (FileNotFoundError, ConnectionError):
        return False
    return not folder.departure()


async def _tell(stay: Stay, note: str) -> None:
    """In the job's log, and on the standard error of its `run`. An older keeper cannot do that."""
    log.warning("%s", note)
    with suppress(RanksnapError, TimeoutError):
        await asyncio.wait_for(keepers.ask(stay.keeper, TELL, Done(note=note)), _TELL_SECONDS)
