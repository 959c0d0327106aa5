"""A pod's GPUs are those that the device plugin has granted to its container. On the fake driver."""

import pytest

from tests.exchange import JOBS
from tests.fakes.gpu import GPUS
from tests.pods.runtime import Pod
from tests.pods.test_network import stop

pytestmark = [pytest.mark.root, pytest.mark.full]


def test_its_gpu_memory_comes_back_on_the_gpu_that_the_next_pod_is_granted(nodes, job, cluster, fake):
    def start(node, *devices):
        options = {"devices": devices, "mounts": {str(fake.driver): fake.driver}, "env": {"RANK": "0"}}
        return Pod(node, "team", "web").start_job(job.label, **options)

    cluster.put(JOBS / "gpu_memory.py")
    first = start(nodes[0], "/dev/nvidia0")
    first.do("sys.path += ['/share']; import ctypes, gpu_memory")
    first.do(f"driver = ctypes.CDLL('{fake.driver}/libcuda.so.1')")
    first.do("gpu = gpu_memory.Device(4 << 20); gpu.write(b'weights')")
    assert [context.gpu for context in fake.contexts()] == [GPUS[0]]
    stop(job, first)

    without = start(nodes[1])
    assert without.exit_code() == 1 and "no GPU" in without.log(), without.log()
    assert start(nodes[1], "/dev/nvidia1").do("result = gpu.read(7).decode()") == "weights"
    assert [context.gpu for context in fake.contexts()] == [GPUS[1]]
