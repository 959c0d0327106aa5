"""A job on the fake driver under Debian's Slurm, which grants GPUs by its cgroups."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from ranksnap.toolchain import apt
from tests.exchange import api
from tests.fakes import gpu_files
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu.ranks import JOBS, Progress
from tests.slurm.cluster import NOBODY, WITH_CGROUPS, Slurm

pytestmark = pytest.mark.full


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="ranksnap-slurm-") as folder:
        yield Path(folder)


@pytest.fixture
def new_slurm(home, portable, request):
    def make(lab, **options):
        request.addfinalizer((slurm := Slurm(lab, home, portable)).stop)
        slurm.start(**options)
        return slurm

    return make


def operations(lab, id):
    with api(lab) as client:
        return [(operation.kind, operation.actor) for operation in client.operations(f"slurm-{id}")]


def test_a_requeued_job_comes_back_on_the_other_gpu(home, new_cluster, new_slurm, tools):
    apt.install(["python3"], print)
    fake = FakeGpu(home / "tools", like=tools)
    fake.install(device_files=True)
    lab = new_cluster(tools=fake.tools).up("--nodes", 3)
    for node in ("n1", "n2"):
        lab.exec(node, "sh", "-ec", gpu_files.PRIVATE_DEV, "sh", 0, 1)
    slurm = new_slurm(lab, gpus=2)
    for script in ("gpu_puppet.py", "gpu_memory.py", "gpu_repeats.py", "gpu_seen.py"):
        shutil.copy(JOBS / script, home)
    # In place of PyTorch's launcher, which the example starts.
    start = f'LD_LIBRARY_PATH={fake.driver} RANK=0 exec /usr/bin/python3 "$6" "$7"'
    slurm.install("torchrun", f'echo "$1 $2 $4" > launched; {start}')
    rank, one_gpu = Progress(slurm.work), ("--nodes=1", "--nodelist=n1", "--gpus-per-node=1")

    def hold_a_gpu():
        id = slurm.submit(*one_gpu, "--partition=high", "--wrap=sleep 600")
        slurm.wait_for(id, "JobState", "RUNNING")
        return id

    def is_on(number):
        """The rank, and a child that it starts now."""
        rank.advance(0, lambda: slurm.job(id)["JobState"] == "FAILED")
        assert [context.gpu for context in fake.contexts()] == [GPUS[number]]
        rank.do("import gpu_seen, json; (FOLDER / 'seen').write_text(json.dumps(gpu_seen.by_a_child()))")
        value = "0" if WITH_CGROUPS else str(number)
        assert json.loads((slurm.work / "seen").read_text()) == [value, [GPUS[number]]]

    first = hold_a_gpu()
    smaller = (*one_gpu, "--cpus-per-task=1", "--mem=2G")
    id = slurm.submit(*smaller, "train.sbatch", home / "gpu_puppet.py", slurm.work, user=NOBODY)
    is_on(1)
    assert (slurm.work / "launched").read_text() == "--nnodes=1 --nproc-per-node=1 --rdzv-endpoint=n1\n"
    rank.do("remembered = step")
    hold_a_gpu()
    slurm.call("scancel", first)
    is_on(0)
    rank.do("assert step > remembered")

    (slurm.work / "stop").touch()
    slurm.wait_for(id, "JobState", "COMPLETED")
    assert operations(lab, id) == [("restore", "nobody"), ("checkpoint", "nobody")]
