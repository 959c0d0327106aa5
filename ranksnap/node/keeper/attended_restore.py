"""A restore into a waiting `ranksnap run`, which gets the job's streams, signals and exit code."""

from ranksnap.model import steps
from ranksnap.model.errors import Refused
from ranksnap.model.steps import Done, Nothing
from ranksnap.node.keeper.handle import Handle
from ranksnap.node.keeper.lease import Lease
from ranksnap.node.keeper.restore_steps import RestoreSteps
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.keeper_protocol import Orders


class AttendedRestore(RestoreSteps):
    def __init__(self, job: Workload, lease: Lease, orders: Orders, handle: Handle) -> None:
        assert orders.restore and orders.launch and orders.caller
        super().__init__(job, orders.stay, lease, orders.restore)
        self._handle = handle
        self._launch = orders.launch
        self._caller = orders.caller

    def _settle_in(self) -> None:
        _demand_no_gain(self._saved.caller, self._caller, self._job.node)
        includes = tuple(dict.fromkeys(self._saved.launch.includes + self._launch.includes))
        self._job.belong_to(self._launch.replace(includes=includes), self._caller)
        self._handle.take_streams(self._job)

    @steps.RELEASE.in_keeper
    def release(self, nothing: Nothing) -> Done:
        done = super().release(nothing)
        self._handle.attach(self._job)
        return done


def _demand_no_gain(old: Caller, new: Caller, node: str) -> None:
    """The processes come back with the rights that they had, so the caller must still have them."""
    if old.pod and new.pod and old.user == new.user and old.uid != new.uid:
        raise Refused(
            f"the job ran as user {old.uid}, and this pod runs as {new.uid}. Set runAsUser to match."
        )
    if (old.uid, old.container) != (new.uid, new.container) or (old.pod and old.user != new.user):
        raise Refused(f"the checkpoint belongs to {old.user}, and you are {new.user} on {node}.")
    if old.user_namespace != new.user_namespace:
        had = "had a user namespace" if old.user_namespace else "had no user namespace"
        raise Refused(f"the job's container {had}, unlike this one on {node}. Start it in the same way.")
    if lacking := sorted({old.gid, *old.groups} - {new.gid, *new.groups}):
        raise Refused(
            f"the job ran in group {', '.join(map(str, lacking))}, which you are not in on {node}. "
            "Join it, or have an operator run `ranksnap restore`."
        )
    if old.uid == 0 and old.capabilities & ~new.capabilities:
        raise Refused(f"the job ran with capabilities that you lack on {node}. Start it with the same ones.")
