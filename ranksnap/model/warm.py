"""Warm starts: which pods may begin from one checkpoint."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated

from pydantic import Field

from ranksnap.model.record import Record

Workload = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9]{0,62}/[a-z0-9][a-z0-9.-]{0,252}$")]
"""Such as `Deployment/model`."""
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_GRANTS = re.compile(r"(NVIDIA|CUDA)_VISIBLE_DEVICES|PCIDEVICE_.*")


class WarmAsk(Record):
    """What the webhook and `ranksnap run` know of a pod, and its node cannot see."""

    workload: Workload
    inputs: str = Field(max_length=64)
    """A digest of its volumes, resources and rights, and of the Secrets and ConfigMaps that it mounts."""
    identities: tuple[str, ...] = ()
    """The variables that hold the pod's name, UID, addresses or node."""


class Warm(Record):
    """What a pod's job could be started from, as its node has worked it out."""

    workload: Workload
    revision: _Digest
    """Of all that a rollout can change."""
    key: _Digest
    """Of that and the hardware. There is at most one checkpoint for each."""
    container: str = Field(max_length=64)
    """The runtime's id."""


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def revision(
    ask: WarmAsk, owner: str, image: str, argv: Sequence[str], cwd: str, env: Mapping[str, str]
) -> str:
    """Leaves out what tells one pod from the next, also where it has been copied into other words."""
    identities = {*ask.identities, "HOSTNAME"}
    values = sorted(filter(None, (env.get(name, "") for name in identities)), key=len, reverse=True)
    own = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, values)) or '(?!)'})(?!\w)")
    ignored = identities | set(_service_links(env))
    kept = {name: value for name, value in env.items() if name not in ignored and not _GRANTS.fullmatch(name)}
    variables = {name: own.split(value) for name, value in kept.items()}
    return digest(owner, ask.workload, ask.inputs, image, [own.split(word) for word in argv], cwd, variables)


def _service_links(env: Mapping[str, str]) -> Iterator[str]:
    """The kubelet gives a pod variables for each Service of its namespace that exists by then."""
    hosts = {
        name.removesuffix("_SERVICE_HOST"): ip for name, ip in env.items() if name.endswith("_SERVICE_HOST")
    }
    links = {
        service
        for service, ip in hosts.items()
        if re.fullmatch(rf"(tcp|udp|sctp)://\[?{re.escape(ip)}\]?:\d+", env.get(f"{service}_PORT", ""))
    }
    for name in env:
        ends = re.finditer(
            r"(?=_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)$)", name
        )
        if any(name[: end.start()] in links for end in ends):
            yield name


def outdated(saved: Sequence[Warm], in_use: Collection[str], *, workload_exists: bool) -> list[bool]:
    """For each of one workload's checkpoints, newest first. `in_use` are the revisions of its pods.

    One that has been scaled to zero keeps those of its newest revision, which is what it has them for.
    """
    wanted = in_use or {warm.revision for warm in saved[:1] if workload_exists}
    return [warm.revision not in wanted for warm in saved]
