"""Jobs on several GPUs, through the whole product. Those on real GPUs use all that the machine has."""

import sys

import pytest

from ranksnap.node.gpu import local_gpus
from tests.fakes.gpu import GPUS
from tests.gpu import default_nccl
from tests.gpu.machine import Job, Machine
from tests.gpu.ranks import JOBS

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


@pytest.fixture
def several(request, tmp_path, tools):
    """A machine of its own, with eight fake GPUs or at least two real ones."""
    real = request.param == "real"
    if real and len(local_gpus(tools).gpus) < 2:
        pytest.skip("needs at least two NVIDIA GPUs")
    machine = Machine(tmp_path, tools, real, lease_seconds=15, gpu_lock_seconds=30)
    if not real:
        machine.fake.install("610.1", GPUS[:8])
    try:
        machine.cluster.ranksnap("up")
        yield machine
    finally:
        for job in tmp_path.glob("job-*"):
            machine.cluster.ranksnap("kill", job.name, check=False)
        machine.cluster.ranksnap("down")


FAKE, REAL = pytest.param("fake", marks=pytest.mark.full), pytest.param("real", marks=pytest.mark.gpu)


def save_restore_and_move(machine, job):
    """The second restore puts each rank on the next GPU."""
    gpus = [gpu.uuid for gpu in machine.driver.inventory().gpus]
    shifted = ",".join(f"{old}={new}" for old, new in zip(gpus, [*gpus[1:], gpus[0]], strict=True))

    def save(*options):
        saved = job.ranksnap("checkpoint", *options).json
        assert saved["rehearsed"] and all("multicast" in warning for warning in saved["warnings"]), saved

    save()
    for options in ((), ("--gpu-map", shifted)):
        job.make_progress()
        save("--stop")
        job.ranksnap("restore", *options)
    job.make_progress()
    save()
    job.finish()


@pytest.mark.parametrize("several", [REAL], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="defaults"),
        pytest.param({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, id="expandable segments"),
        pytest.param({"NCCL_CUMEM_ENABLE": "0"}, id="legacy IPC"),
    ],
)
def test_pytorch_with_nccl_on_all_gpus_keeps_its_losses_bit_for_bit(several, settings):
    job = Job(several, len(several.driver.inventory().gpus))
    job.environment |= settings
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "gpu"]
    job.start([*torchrun, str(JOBS / "torch_several_gpus.py"), str(job.folder)])
    save_restore_and_move(several, job)


@pytest.mark.parametrize("several", [FAKE, REAL], indirect=True)
def test_peer_access_between_two_gpus_of_one_process_is_carried(several):
    save_restore_and_move(several, several.repeating_job("gpu_peers.py"))


@pytest.mark.parametrize("several", [FAKE], indirect=True)
def test_eight_ranks_that_make_nccls_calls_keep_their_sums(several):
    job = Job(several, 8)
    job.start_each([job.folder, 8], default_nccl.build(several.folder, several.fake.driver))
    save_restore_and_move(several, job)
