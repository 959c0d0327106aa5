"""Which pod a caller is in. The kernel names its cgroup, and the runtime says whose cgroup that is.

A pod's variables, files, labels and hostname play no part, since it can choose them all.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ranksnap.model.errors import Refused, Unavailable
from ranksnap.model.names import ENTRYPOINT
from ranksnap.model.pod import Pod
from ranksnap.node.linux import processes
from ranksnap.node.linux.caller import Caller, demand_present
from ranksnap.node.pods.cri import Runtime

_USUAL_SOCKETS = (
    *("/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock", "/run/crio/crio.sock"),
    *("/run/k0s/containerd.sock", "/var/snap/microk8s/common/run/containerd.sock", "/run/cri-dockerd.sock"),
)
_NEVER_ASK = "none"
# cgroupfs: .../podUID/ID. systemd: ...-podUID.slice/RUNTIME-ID.scope. A mix of the two: ....slice:RUNTIME:ID.
_IN_A_POD = re.compile(
    r"pod[0-9a-f_-]{32,36}(?:\.slice)?[/:](?:[a-z-]+[-:])?([0-9a-f]{64})(?:\.scope)?(?=/|$)"
)
_EMPTY_DIRS = "volumes/kubernetes.io~empty-dir"


class Claim(NamedTuple):
    """A cgroup that is named as a pod's container's is. A user who may make cgroups can forge the name."""

    cgroup: str
    """A line of /proc/PID/cgroup, up to the container's id."""
    container: str


def claims_in(cgroups: str) -> list[Claim]:
    """The outermost first: a container can have cgroups below its own, and a node can be in a pod."""
    found = (Claim(line[: m.end()], m[1]) for line in cgroups.split("\n") for m in _IN_A_POD.finditer(line))
    return sorted(found, key=lambda claim: len(_IN_A_POD.findall(claim.cgroup)))


def _claims_of(pid: int) -> list[Claim]:
    return claims_in(os.fsdecode(processes.read(pid, "cgroup")))


def claims(caller: Caller) -> list[Claim]:
    """A pod that the agent itself is in is the whole node, as far as the agent can tell."""
    if not (caller.container and caller.pid):
        return []
    ours, found = {claim.container for claim in _claims_of(os.getpid())}, _claims_of(caller.pid)
    demand_present(caller)
    return [claim for claim in found if claim.container not in ours]


def verified(caller: Caller, claimed: Sequence[Claim], setting: str | None) -> Caller:
    """A caller that seems to be in a pod is never taken for less, which could reach other namespaces."""
    if not claimed or setting == _NEVER_ASK:
        return caller
    if caller.user_namespace:  # whose user could show the keeper other mounts than the runtime made
        raise Refused("in a pod, a job cannot be in a user namespace. Start it outside that.")
    sockets = [Path(setting.removeprefix("unix://"))] if setting else map(Path, _USUAL_SOCKETS)
    causes = []
    for socket in filter(Path.is_socket, sockets):
        try:
            return caller.replace(pod=_pod(socket, claimed[0]))
        except Unavailable as error:
            causes.append(str(error))
    cause = "; ".join(causes) or f"there is no container runtime at {setting or 'any of the usual sockets'}"
    raise Refused(
        f"the agent cannot tell which pod this is: {cause}. The job has not started. Set the agent's "
        "RANKSNAP_CONTAINER_RUNTIME to the socket that the node's kubelet uses."
    )


@lru_cache(256)
def _pod(socket: Path, claim: Claim) -> Pod:
    """None of it changes while the container lives, and no other container gets its id."""
    with Runtime(socket) as runtime:
        listed = runtime.ask("ListContainers", filter={"id": claim.container}).containers
        if not (container := next((each for each in listed if each.id == claim.container), None)):
            raise Unavailable(f"the container runtime at {socket} has no container {claim.container[:12]}")
        details = _details(status := runtime.ask("ContainerStatus", id=container.id, verbose=True))
        if not _is_cgroup_of(claim, details):
            raise Unavailable(f"the caller's cgroup is not that of container {container.id[:12]}")
        sandbox = runtime.ask("PodSandboxStatus", id=container.sandbox).status.metadata
        image = runtime.ask("ImageStatus", image={"name": container.image}, verbose=True)
    config = _details(image).get("imageSpec", {}).get("config") or {}
    return Pod(
        namespace=sandbox.namespace,
        name=sandbox.name,
        uid=sandbox.uid,
        container=container.metadata.name,
        container_id=container.id,
        image=f"sha256:{(image.image.id or container.image).rpartition(':')[2]}",
        image_name=next(iter([*image.image.tags, *image.image.digests]), ""),
        entrypoint=tuple(words) if (words := config.get("Entrypoint")) and words != [""] else (),
        arguments=tuple(config.get("Cmd") or ()),
        volumes=dict(empty_dirs(status.status.mounts, sandbox.uid)) | _of_image(details, container.id),
    )


def _details(status: Any) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(next((pair.value for pair in status.info if pair.key == "info"), "{}"))
    return found


def _is_cgroup_of(claim: Claim, details: dict[str, Any]) -> bool:
    """A runtime notes a container's first process only a moment after that has begun to run."""
    if pid := details.get("pid"):
        return claim in _claims_of(pid)
    given: str = details.get("runtimeSpec", {}).get("linux", {}).get("cgroupsPath", "")
    return claim.cgroup.split(":", 2)[2] == given


def empty_dirs(mounts: Sequence[Any], pod: str) -> Iterator[tuple[str, str]]:
    """Those that the container can write. The kubelet tells a volume's kind by its folder."""
    for mount in (mount for mount in mounts if not mount.readonly):
        top, _, below = mount.source.partition(f"/pods/{pod}/")
        kind, _, name = below.partition("/")
        if below.startswith(f"{_EMPTY_DIRS}/") or (
            kind == "volume-subpaths"
            and os.path.isdir(f"{top}/pods/{pod}/{_EMPTY_DIRS}/{name.split('/')[0]}")
        ):
            yield mount.inside, mount.source


def _of_image(details: dict[str, Any], container: str) -> dict[str, str]:
    """containerd makes a folder for each volume that an image declares. The kubelet knows nothing of it."""
    mounts = details.get("runtimeSpec", {}).get("mounts", ())
    own = f"/containers/{container}/volumes/"
    return {mount["destination"]: mount["source"] for mount in mounts if own in mount.get("source", "")}


def demand_own_name(pod: Pod, job: str) -> None:
    """A namespace's name has no dot, so no name begins as those of two namespaces do."""
    if not job.startswith(f"{pod.namespace}."):
        raise Refused(
            f"this pod is in the namespace {pod.namespace}, so it cannot have the job {job}. "
            f"Use a name that begins with `{pod.namespace}.`"
        )


def command(pod: Pod | None, argv: Sequence[str]) -> tuple[str, ...]:
    """With the image's own words in place of `ENTRYPOINT`. Words are bytes, decoded as Latin-1."""
    if argv[0] != ENTRYPOINT:
        return tuple(argv)
    if not pod:
        raise Refused(f"{ENTRYPOINT} is only for a pod that the node has verified. Write the command out.")
    own = (*pod.entrypoint, *(() if argv[1:] else pod.arguments))
    if not (words := (*(word.encode().decode("latin-1") for word in own), *argv[1:])):
        raise Refused(f"the image of container {pod.container} names no command. Give the pod one.")
    return words
