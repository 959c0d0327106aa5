"""The stacks, each installed into the cache once. A function returns the folder of its programs."""

import sys
from functools import partial

from uv import find_uv_bin

from ranksnap.toolchain.cache import built, digest
from ranksnap.toolchain.commands import run
from ranksnap.toolchain.programs import conda_environment

_NEWEST = "2026-12-30"
"""Holds still what the pinned packages of PyPI depend on."""


def pytorch():
    return _from_conda_forge("pytorch", "pytorch ==2.10.0 cpu_generic*")


def open_mpi():
    return _from_conda_forge("openmpi", "openmpi ==5.0.11", "mpi4py ==4.1.2")


def mpich():
    return _from_conda_forge("mpich", "mpich ==5.0.2", "mpi4py ==4.1.2")


def dask():
    return _from_pypi("dask", "distributed==2026.8.0")


def ray():
    return _from_pypi("ray", "ray==2.60.0")


def _from_conda_forge(name, *specs):
    specs = ("python 3.13.*", *specs)
    return conda_environment(f"test-{name}-{digest(*specs)}", specs, print) / "bin"


def _from_pypi(name, *specs):
    def install(folder):
        uv = partial(run, find_uv_bin(), env={"UV_SYSTEM_CERTS": "1"}, cwd=folder)
        uv("venv", "--python", sys.executable, folder)
        uv("pip", "install", "--python", folder, "--exclude-newer", _NEWEST, "--compile-bytecode", *specs)

    return built(f"test-{name}-{digest(sys.version, _NEWEST, *specs)}", install) / "bin"
