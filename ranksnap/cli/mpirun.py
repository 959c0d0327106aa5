"""`ranksnap mpirun`: an Open MPI or MPICH job, daemons included, as one job.

Run as a module, this file is also what mpirun calls in place of ssh.
"""

import os
import re
import socket
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ranksnap.cli import hostfile, hydra, scheduler, triggers
from ranksnap.cli.options import AsJson
from ranksnap.cli.run import Detach, Includes, Job, finish, launch
from ranksnap.model.errors import RanksnapError

_HOST_OPTIONS = ("-H", "-host", "--host")
_FILE_OPTIONS = ("-hostfile", "--hostfile", "-machinefile", "--machinefile", "--default-hostfile")
_FLAGS = re.compile(
    r"--?(.*oversubscribe|allow-run-as-root|(tag|timestamp)-output|merge-stderr-to-stdout|xml|q|quiet|v|verbose"
    r"|report-(bindings|state-on-timeout|child-jobs-separately)|display-[a-z-]+|use-hwthread-cpus|nolocal"
    r"|pernode|noprefix|debug-daemons.*|leave-session-attached|get-stack-traces|set-.*|preload-binary"
    r"|(en|dis)able-recovery|continuous|stop-(on|in)-.*)"
)
"""mpirun's options that take no value. Those that end in `mca` take two, and the rest one."""
_LOCAL = ("localhost", "127.0.0.1")
_OPEN_MPI_DEFAULTS = {
    # The daemons and ranks map files in their session folder, and the job's /dev/shm moves with it.
    "PRTE_MCA_prte_tmpdir_base": "/dev/shm",
    # Its other way asks the kernel for a route from the address and the interface that it had at the start.
    "OMPI_MCA_reachable": "weighted",
}


def mpirun(
    arguments: Annotated[list[str], typer.Argument(metavar="-- MPIRUN_ARGS...")],
    job: Job = None,
    include: Includes = None,
    restore: triggers.Restore = False,
    wait: triggers.Wait = None,
    checkpoint_on: triggers.CheckpointOn = None,
    every: triggers.Every = None,
    keep: triggers.Keep = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Start an Open MPI or MPICH job that can be checkpointed.

    Run it once, and name the nodes with --host or --hostfile.
    """
    asked = triggers.read(restore, wait, checkpoint_on, every, keep, detach=detach)
    job = job if job is not None else scheduler.job_name()
    here = os.environ.get("RANKSNAP_NODE") or socket.gethostname()
    is_mpich = hydra.is_the("mpirun")
    named = hydra.hosts(arguments) if is_mpich else hosts(arguments)
    others = {host for host in named if host not in _LOCAL and _short(host) != _short(here)}
    includes = [path.resolve() for path in include or ()]
    os.environ["RANKSNAP_MPIRUN"] = "\n".join([job, str(len(others) + 1), *map(str, includes)])
    os.environ |= _for_mpich() if is_mpich else _for_open_mpi()
    command, rest = ["mpirun", *arguments], sorted(others) if restore else ()
    code = launch(job, len(others) + 1, command, includes, detach=detach, index=0, others=rest, asked=asked)
    finish(job, code, as_json)


def _for_open_mpi() -> dict[str, str]:
    return {
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": f"{sys.executable} -m {__name__}",
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        **{name: os.environ.get(name, value) for name, value in _OPEN_MPI_DEFAULTS.items()},
    }


def _for_mpich() -> dict[str, str]:
    return {
        "HYDRA_LAUNCHER": "rsh",  # which, unlike ssh, gets no options of its own
        "HYDRA_LAUNCHER_EXEC": sys.executable,
        "HYDRA_LAUNCHER_EXTRA_ARGS": f"-m {__name__}",
    }


def hosts(arguments: Sequence[str]) -> Iterator[str]:
    """Those that Open MPI's own options name."""
    for option, value in _own_options(arguments):
        if option in _HOST_OPTIONS:
            yield from (entry.partition(":")[0] for entry in value.split(",") if entry)
        elif option in _FILE_OPTIONS:
            yield from (entry.rpartition("@")[2].partition(":")[0] for entry in hostfile.entries(Path(value)))


def _own_options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Those with a value. A program's arguments, which may have a --host too, last until a lone colon."""
    words, in_program = deque(arguments), False
    while words:
        word = words.popleft()
        if in_program or not word.startswith("-"):
            in_program = word != ":"
        elif "=" in word:
            option, _, value = word.partition("=")
            yield option, value
        elif words and word.endswith("mca"):
            for _ in range(min(2, len(words))):
                words.popleft()
        elif words and not _FLAGS.fullmatch(word) and not words[0].startswith("-"):
            yield word, words.popleft()


def _short(host: str) -> str:
    return host.partition(".")[0].lower()


def _start_daemon(node: str, *words: str) -> None:
    """The daemon is the job's command on that node, so it must not detach itself."""
    job, size, *includes = os.environ.pop("RANKSNAP_MPIRUN").split("\n")
    script = " ".join(word for word in words if word != "--daemonize")
    try:
        launch(job, int(size), ["sh", "-c", script], list(map(Path, includes)), detach=True, node=node)
    except RanksnapError as error:
        sys.exit(f"ranksnap: cannot start MPI's daemon on {node}: {error}")


if __name__ == "__main__":
    _start_daemon(*sys.argv[1:])
