"""Restoring a checkpoint."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from temporalio import workflow

from ranksnap.activities.server import Server
from ranksnap.model import steps
from ranksnap.model.errors import RankLost, RanksnapError, Refused
from ranksnap.model.events import JobRestored, OperationFinished
from ranksnap.model.host import Footprint
from ranksnap.model.job import Member
from ranksnap.model.manifest import Manifest
from ranksnap.model.placement import choose_targets, move_addresses, outside_connections
from ranksnap.model.relocation import relocate
from ranksnap.model.replica import Replica
from ranksnap.model.steps import Atlas, Nothing, Placement, Prepared, Target, TargetChecked
from ranksnap.workflows.bandwidth import Bandwidth
from ranksnap.workflows.calls import on_server
from ranksnap.workflows.key_exchange import tables_of
from ranksnap.workflows.operation import Operation
from ranksnap.workflows.saga import Saga

_MANIFEST_TRIES = 3


class CopyMayRun(RankLost):
    """A restored copy may have been let go on a node that cannot be reached, where no lease ends it."""


@workflow.defn(name="restore")
class RestoreWorkflow(Operation):
    @workflow.run
    async def run(self, request: object = None) -> OperationFinished:
        return await self.conduct(request)

    async def perform(self) -> None:
        await self._demand_gone()
        await restore(self, await read_manifest(self), self.request.node_map, self.request.gpu_map)

    async def _demand_gone(self) -> None:
        """Two copies never run at once. The ledger may not yet have heard of an exit, so nodes are asked."""
        job = self.admission.job
        saga = Saga(self, job.keepers)
        try:
            found = dict(zip(saga.keepers, await saga.step(steps.CHECK_GONE, Nothing()), strict=True))
        except RanksnapError as error:
            self.check_cancelled()
            hint = f"If you know that job {job.name} is gone there, say so with `ranksnap kill --force`."
            raise Refused(f"{error}. {hint}") from None
        if running := [node for node, presence in found.items() if not presence.departure]:
            stop = (
                f"Stop it first, with `ranksnap kill {job.name}` or `ranksnap checkpoint {job.name} --stop`."
            )
            remedy = "Choose another name for the replica." if self.request.replica else stop
            raise Refused(f"job {job.name} is still running on {', '.join(running)}. {remedy}")
        for presence in found.values():
            assert presence.departure
            self.journal.relay(presence.departure)


async def read_manifest(operation: Operation) -> Manifest:
    """Of the checkpoint that the operation was admitted for."""
    assert operation.admission.checkpoint
    return await on_server(
        Server.read_manifest,
        operation.admission.checkpoint,
        _MANIFEST_TRIES,
        cancelled=lambda: operation.cancelled,
    )


async def check_targets(
    saga: Saga,
    footprints: Sequence[Footprint],
    gpu_map: Mapping[str, str],
    replaces: Mapping[str, str],
    *,
    trial: bool = False,
) -> list[TargetChecked]:
    """`footprints` are in the order of the saga's nodes."""
    known = {gpu.uuid for footprint in footprints for gpu in footprint.gpu.gpus}
    known |= {
        uuid for footprint in footprints for uuid in footprint.gpu.buses
    }  # also those it could not open
    if unknown := [uuid for uuid in gpu_map if uuid not in known]:
        raise Refused(f"--gpu-map names {', '.join(unknown)}, which none of the job's nodes had.")
    targets = {
        node: Target(
            footprint=footprint,
            gpu_map=dict(gpu_map),
            replaces=replaces.get(node),
            trial=trial,
            replica=saga.attempt.replica,
        )
        for node, footprint in zip(saga.keepers, footprints, strict=True)
    }
    checked = await saga.each(steps.CHECK_TARGET, targets)
    saga.attempt.limits.demand_encryption({target.host.node: target.encrypts for target in checked})
    saved = footprints[0].replica
    if replica := saga.attempt.replica or (saved.replica if saved else None):
        _demand_apart(replica, footprints, checked, attended=bool(saga.operation.request.runs))
    if any(footprint.imported for footprint in footprints) and (old := [t for t in checked if not t.vets]):
        raise Refused(
            f"the checkpoint was imported, and the agent on {old[0].host.node} is of a release that cannot "
            "check whose it is. Upgrade ranksnap there: see docs/install.md."
        )
    unable = next((target for target in checked if target.cannot_translate), None)
    if unable and len(checked) > 1 and _strays(footprints, checked):
        raise Refused(
            f"{unable.host.node} cannot make the job's addresses follow it, so its next connection would "
            f"fail: {unable.cannot_translate}. See docs/addresses.md, or set follow_addresses to false there."
        )
    return checked


def _demand_apart(
    replica: Replica, footprints: Sequence[Footprint], targets: Sequence[TargetChecked], *, attended: bool
) -> None:
    """A replica that cannot be kept from its original is not started."""
    if old := next((target.host.node for target in targets if not target.replicates), None):
        raise Refused(f"{old} runs a release that knows no replicas. Upgrade it, or choose another node.")
    if footprints[0].files_only:
        if replica.ports or (len(footprints) > 1 and not attended):
            raise Refused(
                "the checkpoint holds only files, so the replica's command would start afresh with the ports "
                "and the node names of the original. Give it others, with `ranksnap run --from`."
            )
    elif plain := next((target for target in targets if not target.translates), None):
        connections = sum(bool(s.peer) for s in footprints[0].sockets)
        if replica.ports or len(footprints) > 1 or connections > len(outside_connections(footprints)[0]):
            raise Refused(
                f"the replica needs addresses and ports of its own, and cannot have them because "
                f"{_why_not_translated(footprints, plain)}. See docs/replicas.md."
            )


def _why_not_translated(footprints: Sequence[Footprint], target: TargetChecked) -> str:
    if not all(footprint.network for footprint in footprints):
        return "an earlier release saved it"
    if target.cannot_translate:
        return f"on {target.host.node}, {target.cannot_translate}"
    return f"{target.host.node} has follow_addresses off, or runs an earlier release"


def _strays(footprints: Sequence[Footprint], targets: Sequence[TargetChecked]) -> bool:
    """Whether the job would be left with addresses that no longer lead to it."""
    if all(footprint.files_only for footprint in footprints) or all(t.translates for t in targets):
        return False
    return any(r.whereabouts.is_translated for r in relocate(footprints, [t.host for t in targets]))


def _warn_of_straying(operation: Operation, manifest: Manifest, targets: Sequence[TargetChecked]) -> None:
    footprints = [image.footprint for image in manifest.images]
    if _strays(footprints, targets):
        why = _why_not_translated(footprints, next(target for target in targets if not target.translates))
        operation.journal.warn(
            f"the job's addresses have not followed it, because {why}. Its open connections work, but a new "
            "one to an address or a name that it remembers goes to the old node."
        )


async def restore(
    operation: Operation, manifest: Manifest, node_map: Mapping[str, str], gpu_map: Mapping[str, str]
) -> datetime:
    """Returns when the job began to run."""
    saga = Saga(operation, _new_keepers(operation, manifest, node_map), of_copy=True)
    try:
        async with saga:
            checked = await check_targets(saga, [image.footprint for image in manifest.images], gpu_map, {})
            prepared = await saga.each(steps.FETCH, _placements(saga, manifest, checked))
            operation.journal.flush()
            atlas = Atlas(members=tuple(node.relocation for node in prepared if node.relocation))
            revived = await saga.step(steps.RESTORE, atlas)
            _record_copy(saga, manifest, prepared)
            await saga.step(steps.CONNECT, tables_of(revived))
            # No copy may run that the ledger does not know of.
            await workflow.wait_condition(lambda: operation.journal.written or operation.cancelled)
            await saga.step(steps.RELEASE, Nothing())
    except RankLost as error:
        raise CopyMayRun(str(error)) if steps.RELEASE in saga.begun else error from None
    released = workflow.now()
    _warn_of_straying(operation, manifest, checked)
    await saga.retire_images(manifest)
    if manifest.images[0].footprint.files_only:
        operation.journal.warn("the checkpoint holds only files, so the job's command was started afresh.")
    else:
        await Bandwidth(operation, manifest.bandwidth).verify(saga)
    return released


def _new_keepers(operation: Operation, manifest: Manifest, node_map: Mapping[str, str]) -> dict[str, str]:
    targets = choose_targets([image.node for image in manifest.images], node_map).values()
    waiting = {run.node: run.keeper for run in operation.request.runs}
    return {node: waiting.get(node) or workflow.uuid4().hex[-16:] for node in targets}


def _placements(saga: Saga, manifest: Manifest, checked: Sequence[TargetChecked]) -> dict[str, Placement]:
    waiting = {run.node for run in saga.operation.request.runs}
    return {
        node: own.replace(attended=node in waiting, remote=node not in waiting) if waiting else own
        for node, own in zip(saga.keepers, place(manifest, checked), strict=True)
    }


def _record_copy(saga: Saga, manifest: Manifest, prepared: Sequence[Prepared]) -> None:
    operation = saga.operation
    replica = operation.request.replica
    asked = (*operation.request.runs, *(() if replica else operation.admission.job.members))
    periodic = next((member.periodic for member in asked if member.periodic), None)
    users = {run.node: run.user for run in operation.request.runs}
    warm = next((run.warm for run in operation.request.runs), None)
    members = tuple(
        Member(
            node=node,
            keeper=keeper,
            user=users.get(node) or image.footprint.user,
            periodic=periodic,
            ports=dict(own.ports),
            warm=warm,
        )
        for (node, keeper), image, own in zip(saga.keepers.items(), manifest.images, prepared, strict=True)
    )
    original = replica.source.job if replica else None
    operation.journal.add(JobRestored(checkpoint=manifest.id, members=members, replica_of=original))
    operation.journal.flush()


def place(manifest: Manifest, targets: Sequence[TargetChecked]) -> list[Placement]:
    footprints = [image.footprint for image in manifest.images]
    moves = [move_addresses(old.host, new.host) for old, new in zip(footprints, targets, strict=True)]
    everyones = {old: new for own in moves for old, new in own.items()}
    placements = []
    for image, target, own, outside in zip(
        manifest.images, targets, moves, outside_connections(footprints), strict=True
    ):
        # Several nodes can have one address, on a local bridge. A node's own then wins.
        addresses = {
            s.peer.ip: everyones[s.peer.ip]
            for s in image.footprint.sockets
            if s.peer and s.peer.ip in everyones
        }
        addresses |= {
            address.ip: own.get(address.ip, address.ip) for address in image.footprint.host.addresses
        }
        placements.append(
            Placement(
                image=image, size=len(targets), addresses=addresses, outside=outside, gpu_map=target.gpu_map
            )
        )
    if not all(target.translates for target in targets):
        return placements
    relocations = relocate(footprints, [target.host for target in targets])
    return [own.replace(relocation=relocations[at], position=at) for at, own in enumerate(placements)]
