"""`run --restore` and `run --from`: each node learns whether there is a checkpoint, and then all meet."""

from contextlib import suppress

from temporalio import workflow

from ranksnap.activities.server import Server
from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.model.operation import OperationRequest
from ranksnap.model.placement import pair_nodes
from ranksnap.model.pod import inherits
from ranksnap.model.triggers import Arrival, Choice, Gathered, Gathering
from ranksnap.workflows import nested
from ranksnap.workflows.calls import on_server

_MANIFEST_TRIES = 5
_MOST_NAMED = 8


@workflow.defn(name="choose")
class ChooseWorkflow:
    @workflow.run
    async def run(self, arrival: Arrival) -> Choice:
        return await on_server(Server.choose, arrival, tries=1)


@workflow.defn(name="gather")
class GatherWorkflow:
    """One for each checkpoint. The first arrival starts it, and the last sets off the restore."""

    @workflow.init
    def __init__(self, gathering: Gathering) -> None:
        self._size = len(gathering.checkpoint.nodes)
        self._arrivals: dict[str, Arrival] = {}
        self._closed = False

    @workflow.signal
    def arrive(self, arrival: Arrival) -> None:
        """One from a node that has come before replaces it: that node's agent has been restarted."""
        if not self._closed:
            self._arrivals[arrival.member.node] = arrival
            self._closed = self.missing() <= 0

    @workflow.signal
    def withdraw(self, arrival: Arrival) -> None:
        if not self._closed and self._arrivals.get(arrival.member.node) == arrival:
            del self._arrivals[arrival.member.node]

    @workflow.query
    def missing(self) -> int:
        return self._size - len(self._places())

    @workflow.run
    async def run(self, gathering: Gathering) -> Gathered:
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self._closed or not self._arrivals, timeout=gathering.wait_seconds
            )
        self._closed = True
        try:
            error = await nested.conduct(await self._request(gathering))
        except RanksnapError as refusal:
            error = str(refusal)
        return Gathered(keepers=tuple(one.member.keeper for one in self._arrivals.values()), error=error)

    def _places(self) -> dict[str, int | None]:
        others = dict.fromkeys(node for arrival in self._arrivals.values() for node in arrival.others)
        return others | {node: arrival.index for node, arrival in self._arrivals.items()}

    async def _request(self, gathering: Gathering) -> OperationRequest:
        checkpoint, replica = gathering.checkpoint, gathering.replica
        job, option = (gathering.job, "--from") if replica else (checkpoint.job, "--restore")
        places, runs = self._places(), tuple(arrival.member for arrival in self._arrivals.values())
        if self.missing():
            named = ", ".join(sorted(places)[:_MOST_NAMED]) + (", ..." if len(places) > _MOST_NAMED else "")
            raise Refused(
                f"{len(places)} of the {self._size} nodes of job {job} came ({named}). "
                f"Start `ranksnap run {option}` on each, or give them longer with --wait."
            )
        manifest = await on_server(Server.read_manifest, checkpoint, _MANIFEST_TRIES)
        owner = manifest.images[0].footprint.user
        if not all(inherits(run.user, owner, checkpoint.job) for run in runs):
            raise Refused(f"checkpoint {checkpoint.id} belongs to {owner}. Choose another name for your job.")
        return OperationRequest(
            id=nested.new_id(),
            kind="restore",
            job=job,
            actor=runs[0].user,
            checkpoint=checkpoint.id,
            node_map=pair_nodes({image.node: image.index for image in manifest.images}, places),
            trigger="restart",
            runs=runs,
            replica=replica,
        )


WORKFLOWS = (ChooseWorkflow, GatherWorkflow)
