"""Jobs of an ordinary user under Debian's Slurm."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from ranksnap.toolchain import apt
from tests.cluster import wait_until
from tests.containers.test_user_namespace import ENROOT, unpack
from tests.exchange import api
from tests.fakes import gpu_files
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu.ranks import JOBS, Progress
from tests.slurm.cluster import NOBODY, WITH_CGROUPS, Slurm

pytestmark = pytest.mark.full
COUNTER = """
i=$SLURM_NODEID; echo start >> starts.$i; n=0; sum=0
until [ -e end ]; do
    n=$((n + 1)); sum=$((sum + n)); cat /proc/$$/cgroup > draft.$i; mv draft.$i cgroups.$i
    echo $n >> steps.$i; sleep 0.2
done
echo "node $i of $(id -u): $n steps, which sum to $sum"; exit 7
"""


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


class Counter:
    """A job on both nodes."""

    def __init__(self, slurm):
        self._slurm = slurm
        script = ("preemptible.sbatch", "sh", "-c", COUNTER)
        self.id = slurm.submit("--nodes=2", "--time=60", *script, user=NOBODY)
        self.advance()

    def _steps(self, node):
        log = self._slurm.work / f"steps.{node}"
        return list(map(int, log.read_text().split())) if log.exists() else []

    def advance(self):
        """Its processes are then among those that Slurm tracks and confines as its step."""
        before = [len(self._steps(node)) + 1 for node in (0, 1)]
        wait_until(lambda: all(len(self._steps(node)) > before[node] for node in (0, 1)), "steps", 240)
        for node in (0, 1):
            lines = (self._slurm.work / f"cgroups.{node}").read_text().splitlines()
            in_step = {line.split(":")[1] for line in lines if f"/job_{self.id}/step_" in line}
            assert in_step == ({"freezer", "devices", "cpuset", "memory"} if WITH_CGROUPS else set())

    def preempt(self):
        urgent = self._slurm.submit("--nodes=2", "--exclusive", "--partition=high", "--wrap=true")
        self._slurm.wait_for(self.id, "Restarts", 1)
        self._slurm.wait_for(urgent, "JobState", "COMPLETED")
        self.advance()

    def finish(self):
        slurm = self._slurm
        (slurm.work / "end").touch()
        slurm.wait_for(self.id, "JobState", "FAILED")
        assert slurm.job(self.id)["ExitCode"] == "7:0"
        output = (slurm.work / f"slurm-{self.id}.out").read_text()
        for node in (0, 1):
            steps = self._steps(node)
            assert steps == list(range(1, len(steps) + 1))
            assert (slurm.work / f"starts.{node}").read_text() == "start\n"
            assert f"node {node} of {NOBODY}: {len(steps)} steps, which sum to {sum(steps)}" in output


def operations(lab, id):
    with api(lab) as client:
        return [(operation.kind, operation.actor) for operation in client.operations(f"slurm-{id}")]


def test_a_job_goes_on_where_it_was_after_a_preemption_and_after_its_time_limit(lab, new_slurm):
    job = Counter(slurm := new_slurm(lab))
    job.preempt()

    # Now it is within the script's ten minutes of its limit.
    slurm.call("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    slurm.wait_for(job.id, "Restarts", 2)
    slurm.wait_for(job.id, "JobState", "PENDING")
    slurm.call("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.advance()

    job.finish()
    assert operations(lab, job.id) == [("restore", "nobody"), ("checkpoint", "nobody")] * 2


def test_a_job_in_a_user_namespace_is_preempted_and_resumed(lab, new_slurm, portable, home):
    """Each task makes its container and then becomes the command, as under pyxis."""
    slurm = new_slurm(lab)
    unpack(home / "root", NOBODY)
    mounts = " ".join(f"--mount={place}" for place in (portable, home / "agent", slurm.work))
    enroot = f"{portable}/bin/python {shutil.copy(ENROOT, home)} --remap-root {mounts} {home}/root"
    slurm.install("ranksnap", f'exec {enroot} {portable}/bin/ranksnap "$@"')
    (job := Counter(slurm)).preempt()
    job.finish()
    assert operations(lab, job.id) == [(kind, f"container:{NOBODY}") for kind in ("restore", "checkpoint")]


@pytest.mark.parametrize("constrained", [True, False], ids=["ConstrainDevices", "by the variable"])
def test_a_requeued_job_comes_back_on_the_other_gpu(home, new_cluster, new_slurm, tools, constrained):
    apt.install(["python3"], print)
    fake = FakeGpu(home / "tools", like=tools)
    fake.install(device_files=True)
    lab = new_cluster(tools=fake.tools).up("--nodes", 3)
    for node in ("n1", "n2"):
        lab.exec(node, "sh", "-ec", gpu_files.PRIVATE_DEV, "sh", 0, 1)
    slurm = new_slurm(lab, gpus=2, constrain_devices=constrained)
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
        value = "0" if constrained and WITH_CGROUPS else str(number)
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
