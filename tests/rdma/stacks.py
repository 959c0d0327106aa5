"""NCCL, NIXL and UCC as their makers publish them, fetched once and copied to the guests."""

import shlex
import shutil
import sys
from pathlib import Path

from uv import find_uv_bin

from ranksnap.toolchain.cache import built
from ranksnap.toolchain.commands import run
from ranksnap.toolchain.programs import from_conda_forge
from tests.native.verbs_rig import compile_c
from tests.rdma.jobs import on_both

# nccl_net.c knows one version of NCCL's interface to networks.
_NCCL, _NIXL, _UCC = "nvidia-nccl-cu12==2.30.7", "nixl-cu12==1.5.1", "1.8.*"
_SOURCES = Path(__file__).parent / "programs"
_THERE = "/opt/stacks"
_UNUSED = shutil.ignore_patterns("*cuda*", "*nccl*", "nixl_ep_*", "include", "*.a")
"""What needs a GPU, or a compiler."""


def _wheel(requirement):
    """For the guests' Python, and without the CUDA packages that it names."""

    def unpack(folder):
        options = ("--no-deps", "--only-binary=:all:", "--link-mode=copy", "--target", folder)
        guests = ("--python-version=3.13", "--python-platform=x86_64-manylinux_2_39")
        environment = {"UV_SYSTEM_CERTS": "1", "UV_PYTHON": sys.executable}
        run(find_uv_bin(), "pip", "install", *options, *guests, requirement, env=environment)

    return built(f"test-{requirement.replace('==', '-')}", unpack)


def _distance(library, start, end):
    places = {
        row[0]: row[2] for row in map(str.split, run("nm", "--portability", library).splitlines()) if row[2:]
    }
    return int(places[end], 16) - int(places[start], 16)


def install(lab):
    """Returns the commands for a `Job`."""
    nccl, ucc = _wheel(_NCCL) / "nvidia/nccl/lib/libnccl.so.2", from_conda_forge("ucc", _UCC, print).parent
    shutil.rmtree(folder := lab.share / "stacks", ignore_errors=True)
    shutil.copytree(_wheel(_NIXL), folder, ignore=_UNUSED)
    shutil.copytree(ucc / "lib", folder / "lib", symlinks=True, ignore=_UNUSED)
    for file in (nccl, _SOURCES / "nixl_moves.py"):
        shutil.copy(file, folder)
    compile_c("-o", folder / "nccl_net", _SOURCES / "nccl_net.c")
    with_ucc = ("-isystem", ucc / "include", f"-L{ucc}/lib", "-lucc", "-Wl,-rpath,$ORIGIN/lib")
    compile_c("-o", folder / "ucc_sums", _SOURCES / "ucc_sums.c", *with_ucc)
    on_both(lab, f"cp -au {shlex.quote(str(folder))} /opt")
    shutil.rmtree(folder)
    distance = _distance(nccl, "ncclGetVersion", "ncclNetIb")
    programs = {
        "nccl": f"NCCL={_THERE}/{nccl.name} NCCL_NET_DISTANCE={distance} NCCL_DEBUG=WARN {_THERE}/nccl_net",
        "nixl": f"python3 {_THERE}/nixl_moves.py",
        # Its libibverbs looks for providers where it was installed.
        "ucc": f"RDMAV_DRIVERS={_THERE}/lib/libibverbs/librxe {_THERE}/ucc_sums",
    }
    return {
        name: (f"serve {port} env {program} {port}", f"call {port} env {program} {port} n1")
        for port, (name, program) in enumerate(programs.items(), 7401)
    }
