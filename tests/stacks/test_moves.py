"""Real frameworks, unmodified and with their default settings, through a swap and a move to other nodes."""

import pytest

from ranksnap.lab.network import address_of
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from tests.stacks import installed

pytestmark = [pytest.mark.full, pytest.mark.root, pytest.mark.long, pytest.mark.timeout(1500)]
FIRST, SECOND = address_of(1), address_of(2)


@pytest.mark.parametrize(
    "rendezvous",
    ["--master-addr n1 --node-rank {}", "--rdzv-backend c10d --rdzv-endpoint n1 --rdzv-id job"],
    ids=["static", "c10d"],
)
def test_torchrun_makes_new_groups(job, rendezvous):
    commands = (f"torchrun --nnodes 2 {rendezvous.format(rank)} torch_groups.py" for rank in (0, 1))
    job.start(installed.pytorch(), *commands)
    output = job.travel()
    for rank in (0, 1):
        assert f"rank {rank} ends with {1000 * (1 + 2) * 2**5}" in output


def test_dask_workers_fetch_from_others_for_the_first_time(job):
    job.start(
        installed.dask(),
        "dask scheduler --host n1 & dask worker n1:8786 --name first & python dask_client.py",
        "dask worker n1:8786 --name second --nworkers 2",
    )
    assert f"ends with {4 * sum(range(1000)) + 3}" in job.travel()


def test_ray_starts_new_actors_and_sends_them_objects(job):
    # Even with its statistics off, Ray's head reports that fact. Without this file it also asks the
    # clouds' metadata services where it is.
    (job.folder / "ray_bootstrap_config.yaml").write_text("{}")
    silent = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none:", "HOME": str(job.folder)}
    job.start(
        installed.ray(),
        f"ray start --head --node-ip-address {FIRST}; touch head; python ray_driver.py {FIRST}; touch over",
        f"""until [ -e head ]; do sleep 0.2; done
        ray start --address {FIRST}:6379 --node-ip-address {SECOND} --resources '{{"second": 3}}'
        python -c 'import turns; turns.wait_for("over")' """,
        **silent,
    )
    assert "ends with 7000000" in job.travel()


def test_open_mpi_ranks_talk_for_the_first_time(job):
    job.mpirun(installed.open_mpi(), "--allow-run-as-root --host n1:2,n2:2 -n 4 python mpi_pairs.py")
    output = job.travel()
    for rank in range(4):
        assert f"rank {rank} ends with 600000" in output


def test_mpich_ranks_talk_to_processes_that_they_spawn(job):
    """Over UCX, MPICH connects all its ranks at the start. So only a new process needs a new connection."""
    job.mpirun(installed.mpich(), "-hosts n1,n2 -n 2 python mpi_spawn.py")
    output = job.travel()
    for rank in range(2):
        assert f"rank {rank} ends with 600000" in output


def test_go_listens_and_dials_without_the_c_library(job):
    apt.install(["golang-go"], print)
    cache = {"CGO_ENABLED": "0", "GOCACHE": str(job.folder / "cache"), "GOPATH": str(job.folder / "go")}
    run("go", "build", "dial.go", cwd=job.folder, env=cache)
    job.start(job.folder, "dial n1 n2", "dial n2 n1")
    output = job.travel()
    assert f"n1 heard [n2/0@{SECOND} n2/1@{SECOND} n2/2@{SECOND}]" in output
    assert f"n2 heard [n1/0@{FIRST} n1/1@{FIRST} n1/2@{FIRST}]" in output
