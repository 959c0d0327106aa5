"""Which GPUs a job has been granted, and that it keeps to the new ones after a restore."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from ranksnap.model.host import Owner
from ranksnap.node.gpu import local_gpus, moves
from ranksnap.node.gpu.access import Access
from ranksnap.node.job_files import devices
from ranksnap.node.job_files.root import JobRoot
from tests.cluster import wait_until
from tests.exchange import LabJob
from tests.fakes import gpu_files
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu.ranks import JOBS, Progress, each_driver

A, B, C, D = NODE = GPUS[:4]
VISIBLE = "CUDA_VISIBLE_DEVICES"


def grant(tools, root=Path("/"), groups=(), uid=0, **env):
    may_open = partial(devices.openable, JobRoot(root, Owner(uid=uid, gid=uid)), list(map(str, groups)))
    return local_gpus(tools, Access(may_open, env)).grant


@pytest.mark.parametrize(("order", "expected"), [("FASTEST_FIRST", [A, C]), ("PCI_BUS_ID", [B, A])])
def test_numbers_count_in_the_order_that_cuda_uses(fake, order, expected):
    fake.install(gpus=NODE, faster=C)
    env = {VISIBLE: "1,0", "CUDA_DEVICE_ORDER": order}
    printed = subprocess.check_output([sys.executable, JOBS / "gpu_seen.py"], env=fake.job_environment | env)
    assert list(grant(fake.tools, **env).granted) == json.loads(printed)[1] == expected


@pytest.mark.root
def test_gpus_that_cannot_be_opened_are_left_out_and_the_rest_are_numbered_from_0(fake):
    """A GPU is missing from /dev, is another device there, is root's alone, or is denied by a cgroup."""
    fake.install(gpus=GPUS[:6], device_files=True)
    inner = """
rm /dev/nvidia0; mount --bind /dev/null /dev/nvidia1; chmod 600 /dev/nvidia2; echo; read -r _
"""
    private = f"set -- 0 1 2 3 4 5\n{gpu_files.PRIVATE_DEV}{inner}"
    command = ["unshare", "--mount", "sh", "-ec", private]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        root, node = Path(f"/proc/{caller.pid}/root"), f"set -- 0 1 2 3 4 5\n{gpu_files.PRIVATE_DEV}"
        assert gpu_files.own_device_cgroups()
        for parent in gpu_files.own_device_cgroups().values():
            with gpu_files.denying(parent, 4) as group:
                asked = f"grant(Path('{fake.tools}'), Path('{root}'), ['{group}'], 4321, {VISIBLE}='1')"
                code = f"from tests.gpu.test_grants import *; print({asked}.model_dump_json())"
                agent = ["unshare", "--mount", "sh", "-ec", f'{node}"$0" -c "{code}"', sys.executable]
                found = json.loads(subprocess.check_output(agent))
            assert (found["reachable"], found["granted"]) == ([GPUS[3], GPUS[5]], [GPUS[5]]), parent


@each_driver
def test_the_grant_is_what_the_driver_shows(node, tools, tmp_path):
    """One card cannot be swapped, so the job is then told that it used to be on the second of two."""
    ranks, tools = node.ranks, tmp_path / "tools" if (tmp_path / "tools").exists() else tools
    ranks.start("gpu_puppet.py", 1)
    first = grant(tools).reachable[0]
    for value in ("0,nonsense", "", "-1,0", "99", first[:12]):
        expected = list(grant(tools, **{VISIBLE: value}).granted)
        ranks.do(
            f"import gpu_seen; assert gpu_seen.by_a_child({VISIBLE}={value!r})[1] == {expected}, {value!r}"
        )
    moves.renumber(ranks.control, [A, B], [first], {B: first}, [first])
    ranks.do(f"assert gpu_seen.by_a_child({VISIBLE}='1') == ['0', ['{first}']]")
    ranks.do(f"assert gpu_seen.by_a_child({VISIBLE}='{B}') == ['{first}', ['{first}']]")
    late = "from gpu_seen import *; os.environ |= {'RANKSNAP_GPU_RESTORES': '0', '%s': '1'}; print(seen())"
    command = [sys.executable, "-c", late % VISIBLE]
    ranks.do(f"assert {first.encode()} in gpu_seen.subprocess.check_output({command}, cwd='{JOBS}')")
    ranks.finish()


SWAP = {A: A, B: D, C: C, D: B}


@pytest.mark.parametrize(
    ("value", "journey", "expected"),
    [
        pytest.param("1", [(SWAP, [D])], ["3", [D]], id="number"),
        pytest.param(B[:9], [(SWAP, [D])], [D, [D]], id="uuid"),
        pytest.param("2,1", [(SWAP, [C, D])], ["2,3", [C, D]], id="several"),
        pytest.param("1", [(SWAP, [D]), ({A: D, B: B, C: C, D: A}, [A])], ["0", [A]], id="twice"),
        pytest.param("0", [(SWAP, [D])], ["-1", []], id="not granted"),
        pytest.param(D, [(SWAP, [D])], [D, [D]], id="learnt since"),
        pytest.param(None, [(SWAP, NODE)], ["0,3,2,1", [A, D, C, B]], id="unset"),
        pytest.param(None, [(dict(zip(NODE, NODE, strict=True)), NODE)], [None, list(NODE)], id="unmoved"),
    ],
)
def test_what_begins_to_use_cuda_after_a_restore_gets_the_new_gpus(
    fake, ranks, tools, value, journey, expected
):
    """First a child, and then the process itself, which was there before."""
    fake.install(gpus=NODE)
    code = "from gpu_seen import *; print(flush=True); input(); print(json.dumps([by_a_child(), seen()]))"
    env = fake.job_environment | {"RANKSNAP_CONTROL": str(ranks.control), "PATH": os.defpath}
    env |= {"LD_PRELOAD": str(tools / "preload/libranksnap_gpu_gate.so")} | (
        {VISIBLE: value} if value else {}
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=env, cwd=JOBS, **pipes) as launcher:
        launcher.stdout.readline()
        for pairs, allowed in journey:
            moves.renumber(ranks.control, NODE, NODE, pairs, allowed)
        assert json.loads(launcher.communicate(b"\n")[0]) == [expected, [value, expected[1]]]


def test_a_rank_can_make_no_context_on_a_gpu_that_it_has_lost(fake, ranks):
    ranks.start("gpu_puppet.py", 1)
    attempts = """
context = ctypes.byref(ctypes.c_void_p())
statuses = device.cuda.cuDevicePrimaryCtxRetain(context, 1), device.cuda.cuCtxCreate_v2(context, 0, 1)
"""
    moves.renumber(ranks.control, [A, B], [A, B], {A: A, B: B}, [A])
    ranks.do(f"{attempts}assert statuses == (101, 101), statuses")
    assert fake.used_bytes(B) == 0
    moves.renumber(ranks.control, [A, B], [A, B], {A: A, B: B}, [A, B])
    ranks.do(f"{attempts}assert statuses == (0, 0), statuses; device.join()")
    ranks.finish()


class Granted(LabJob):
    """A rank on n1, whose `run` is granted GPUs by the variable, by its /dev, or by both."""

    def __init__(self, cluster, fake):
        super().__init__(cluster)
        self.fake, self.rank, self._runs = fake, Progress(self.folder), []

    def run(self, value, without=()):
        files = " ".join(str(n) for n in range(len(NODE)) if n not in without)
        script = f'(set -- {files}\n{gpu_files.PRIVATE_DEV}); exec env "$@"'
        variables = ["RANK=0", f"LD_LIBRARY_PATH={self.fake.driver}", *([f"{VISIBLE}={value}"] * bool(value))]
        run = ["ranksnap", "run", "--job", self.name, "--restore", "--checkpoint-on", "TERM", "--"]
        command = ["unshare", "--mount", "sh", "-ec", script, "sh", *variables, *run]
        rank = [sys.executable, JOBS / "gpu_puppet.py", self.folder]
        self._runs.append(self.cluster.spawn("lab", "exec", "n1", "--", *command, *rank))
        return self._runs[-1]

    def is_on(self, gpu, value, run=None):
        """The rank, and a child that it starts now."""
        self.rank.advance(0, lambda: run and run.poll() is not None)
        assert not run or run.poll() is None, run.communicate()
        assert [context.gpu for context in self.fake.contexts()] == [gpu]
        self.rank.do("import gpu_seen, json; (FOLDER / 'seen').write_text(json.dumps(gpu_seen.by_a_child()))")
        assert json.loads((self.folder / "seen").read_text()) == [value, [gpu]]
        others = [other for other in NODE if other != gpu]
        wait_until(lambda: not any(map(self.fake.used_bytes, others)), "the other GPUs to be free")

    def preempt(self, run):
        run.send_signal(signal.SIGTERM)
        errors = run.communicate(timeout=180)[1]
        assert run.returncode == os.EX_TEMPFAIL, errors

    def clean_up(self):
        for run in self._runs:
            with run:
                run.kill()
        super().clean_up()


@pytest.fixture
def job(new_cluster, tmp_path, tools):
    fake = FakeGpu(tmp_path / "tools", like=tools)
    fake.install(gpus=NODE, device_files=True)
    lab = new_cluster(tools=fake.tools).up("--nodes", 1)
    lab.exec("n1", "sh", "-ec", gpu_files.PRIVATE_DEV, "sh", *range(len(NODE)))
    job = Granted(lab, fake)
    yield job
    job.clean_up()


@pytest.mark.full
def test_a_job_follows_the_variable_and_is_refused_without_a_gpu(job):
    job.is_on(B, "1", run := job.run("1"))
    job.preempt(run)
    for refused, cause in ((("-1",), "is granted no GPU"), (("0", [0, 1, 2]), "could open 4 GPUs")):
        run = job.run(*refused)
        assert cause in run.communicate(timeout=120)[1] and run.returncode == 1
    job.is_on(D, "3", run := job.run(D))
    job.preempt(run)
    job.do("restore", gpu_map={D: A})
    job.is_on(A, "0")
    job.do("checkpoint", stop=True)
    job.is_on(C, "2", job.run("2"))


@pytest.mark.full
def test_a_job_that_could_open_one_gpu_goes_on_seeing_only_one(job):
    job.is_on(B, None, run := job.run(None, without=[0, 2, 3]))
    job.preempt(run)
    job.is_on(D, None, run := job.run("2", without=[0]))
    job.preempt(run)
    assert f"takes {D}, for which no scheduler was asked" in "".join(job.do("restore").warnings)
    job.is_on(D, None)
    job.do("migrate", node_map={"n1": "n1"}, gpu_map={D: C})
    job.is_on(C, None)
