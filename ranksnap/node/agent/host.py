"""This node's hardware and addresses, and whether they can take a saved job."""

import os
import platform
import socket
import subprocess
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from ranksnap import paths
from ranksnap.model.errors import Refused
from ranksnap.model.gpu import GpuUse, cautions, plan_devices, plan_replica, sharing
from ranksnap.model.host import Footprint, Host, Owner
from ranksnap.model.placement import move_addresses
from ranksnap.model.replica import Replica
from ranksnap.model.steps import Target, TargetChecked
from ranksnap.model.whereabouts import Binding
from ranksnap.node.gpu import local_gpus
from ranksnap.node.gpu.access import Access
from ranksnap.node.job_files import devices, of_replicas
from ranksnap.node.job_files.check import FileCheck
from ranksnap.node.job_files.homecoming import Homecoming
from ranksnap.node.job_files.root import JobRoot, owner_named, owner_of
from ranksnap.node.linux import network_namespace
from ranksnap.node.linux.caller import Caller, demand_present
from ranksnap.node.network import interfaces, listeners, names, translation
from ranksnap.node.pods.own_files import misfits
from ranksnap.node.ranks.rdma import local_devices, shortfalls
from ranksnap.node.ranks.rdma.devices import Granted
from ranksnap.node.state.image import Image
from ranksnap.settings import Settings

# On x86, the flags for instructions that a program may have chosen to use. The rest concern the kernel.
_INSTRUCTIONS = (
    *("abm", "adx", "aes", "amx", "avx", "bmi", "clflushopt", "clwb", "f16c", "fma", "fsgsbase", "gfni"),
    *("movbe", "movdir", "pclmul", "pku", "popcnt", "rdpid", "rdrand", "rdseed", "rtm", "sha", "sse"),
    *("ssse3", "vaes", "vpclmul", "waitpkg", "xsave"),
)
_FIRST_FREE_PORT = 1024


def describe(settings: Settings, *, gpus: bool = False) -> Host:
    cpu, features = _cpu()
    addresses = tuple(interfaces.addresses())
    return Host(
        node=settings.node,
        kernel=platform.release(),
        machine=platform.machine(),
        cpu=cpu,
        cpu_features=features,
        criu=_criu_version(paths.tools()),
        address=own_address(settings),
        addresses=addresses,
        gpu=local_gpus(paths.tools()) if gpus else GpuUse(),
        rdma=local_devices(),
        names=names.own({address.ip for address in addresses}),
    )


def processor() -> tuple[str, tuple[str, ...]]:
    """What a program may have come to depend on."""
    return platform.machine(), _cpu()[1]


def own_address(settings: Settings) -> str:
    if settings.node_address:
        return settings.node_address
    name, _, port = settings.temporal.rpartition(":")
    family, kind, _, _, temporal = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(temporal)  # sends nothing
        return str(route.getsockname()[0])


def check_target(
    settings: Settings,
    target: Target,
    leaving: list[int],
    caller: Caller | None = None,
    env: Mapping[str, str] = {},
) -> TargetChecked:
    """Refuses with every reason at once, and changes nothing.

    `leaving` are processes that will be gone before the restore. `caller` waits to take the job over,
    and `env` are its variables.
    """
    saved, here = target.footprint, describe(settings)
    if saved.container and not (caller and caller.container):
        raise Refused("the job ran in a container. Start `ranksnap run --restore` in a new one of its image.")
    if saved.pod and caller and (misfit := next(misfits(saved.pod, caller.pod), None)):
        raise Refused(misfit)
    if saved.own_network and not (caller or target.trial):
        raise Refused("the job had a network of its own. Start `ranksnap run --restore` in the next one.")
    owner = owner_of(caller) if caller else saved.owner or owner_named(saved.user)
    root = JobRoot(Path(f"/proc/{caller.pid if caller else 'self'}/root"), owner)
    if caller:
        demand_present(caller)
    with network_namespace.entered(caller):
        if caller and caller.network:
            here = interfaces.from_inside(here, here.node, root)
        return _compare(settings, target, here, root, leaving, caller, env)


def _compare(
    settings: Settings,
    target: Target,
    here: Host,
    root: JobRoot,
    leaving: list[int],
    caller: Caller | None,
    env: Mapping[str, str],
) -> TargetChecked:
    saved = target.footprint
    granted: Granted = (
        partial(devices.openable, root, caller.cgroups) if caller and caller.container else list
    )
    if caller:
        here = here.replace(rdma=local_devices(granted))
    if saved.gpu.ranks:
        access = Access(partial(devices.openable, root, caller.cgroups if caller else ()), env)
        here = here.replace(gpu=local_gpus(paths.tools(), access))
    files = FileCheck(root, here.node, leaving, exact_rights=bool(caller or saved.owner))
    replica = target.replica or (saved.replica.replica if saved.replica else None)
    if not replica:  # whose temporary folders are made in `fetch`
        Homecoming(files, saved.job, [file for file in saved.files if file.carried]).examine()
    framed = ("/", "/dev") if caller and caller.user_namespace else ()  # the job gets others, in `fetch`
    needed = of_replicas.needed(saved, new_replica=bool(target.replica))
    files.examine((file for file in needed if file.path not in framed), settings.step_seconds / 2)
    wanted = settings.follow_addresses and saved.network is not None
    obstacle = translation.obstacle(paths.tools()) if wanted else ""
    translates = wanted and not obstacle
    problems = [
        *(() if saved.files_only else _hardware_problems(saved, here, granted)),
        *(
            _port_problems(saved, here, leaving, translates, replica)
            if caller or not saved.own_network
            else ()
        ),
        *(_privileged_ports(replica, root.owner) if replica else ()),
        *files.summary(),
    ]
    gpu_map = {}
    try:
        gpu_map = (plan_replica if target.replica else plan_devices)(saved.gpu, here.gpu, target.gpu_map)
    except Refused as error:
        problems.append(f"on {here.node}, {error}.")
    if problems:
        raise Refused("\n".join(problems))
    of_gpus = [] if target.trial else list(cautions(saved.gpu, here.gpu, gpu_map, scheduled=bool(caller)))
    of_gpus += sharing(saved.gpu, here.gpu, gpu_map) if target.replica else ()
    warnings = (*files.warnings, *(f"on {here.node}, {caution}." for caution in of_gpus))
    checked = TargetChecked(host=here, gpu_map=gpu_map, warnings=warnings, replicates=True)
    return checked.replace(translates=translates, cannot_translate=obstacle, encrypts=True, vets=True)


def demand_spare_room(saved: Footprint, node: str) -> None:
    """For a `verify` where the job runs. If it is preempted, its image must fit beside the one on trial."""
    if short := Image.shortage(node, 2 * saved.image_bytes, needer=""):
        remedy = "Free some room, or use --map."
        raise Refused(f"{short} for this image and for a checkpoint of the job that runs there. {remedy}")


def _hardware_problems(saved: Footprint, here: Host, granted: Granted) -> Iterator[str]:
    old = saved.host
    if here.machine != old.machine:
        yield f"{here.node} is {here.machine} and {old.node} was {old.machine}. Choose a node of that kind."
    elif missing := sorted(set(old.cpu_features) - set(here.cpu_features)):
        yield (
            f"the CPU of {here.node} lacks {', '.join(missing)}, which {old.node} had and the job may use. "
            "Choose a node with the same CPU or a later one."
        )
    needed, present = ({device.name for device in own} for own in (saved.rdma.devices, here.rdma))
    if len(present) < len(needed):
        yield (
            f"{here.node} has {len(present)} active RDMA devices, and the job used "
            f"{', '.join(sorted(needed))} on {old.node}. Bring its ports up, or choose another node."
        )
    else:
        yield from shortfalls(saved.rdma.needs, here.node, granted)
    if short := Image.shortage(here.node, saved.image_bytes):
        yield f"{short}. Free some room."


def _privileged_ports(replica: Replica, owner: Owner) -> Iterator[str]:
    """CRIU binds them as root."""
    for old, new in replica.ports.items():
        if new != old and new < _FIRST_FREE_PORT and (owner.uid or owner.container):
            yield f"--port {old}={new} asks for a port that only root may have. Choose one from 1024 on."


def _port_problems(
    saved: Footprint, here: Host, leaving: list[int], translates: bool, replica: Replica | None
) -> Iterator[str]:
    """A node that translates finds other ports for those that the kernel chose, and for a replica's."""
    if not translates or not saved.network or (wanted := saved.network.numbered) is None:
        ends = (s.local for s in saved.sockets if s.peer is None)
        wanted = tuple(Binding(protocol="tcp", ip=end.ip, port=end.port) for end in ends)
    if replica and translates:
        wanted = tuple(b.replace(port=replica.ports[b.port]) for b in wanted if b.port in replica.ports)
    busy = listeners.in_the_way(wanted, move_addresses(saved.host, here), leaving)
    for protocol, port in dict.fromkeys((binding.protocol, binding.port) for binding in busy):
        kind = "port" if protocol == "tcp" else "UDP port"
        yield f"{kind} {port} is in use on {here.node}, where the job listens. Free the port."


@cache
def _cpu() -> tuple[str, tuple[str, ...]]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in first.split("\n"))}
    flags = [flag for flag in fields.get("flags", "").split() if flag.startswith(_INSTRUCTIONS)]
    return fields.get("model name", platform.machine()), tuple(flags or fields.get("Features", "").split())


@cache
def _criu_version(tools: Path) -> str:
    if not os.access(criu := tools / "bin/criu", os.X_OK):
        raise Refused(f"{criu} is missing. Run `ranksnap setup` on that node.")
    said = subprocess.run([criu, "--version"], capture_output=True, text=True, check=True).stdout
    return said.split()[1]
