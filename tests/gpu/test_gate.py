"""The gate on CUDA calls."""

import platform
import shlex
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ranksnap.model.errors import NotQuiet, RankLost, RanksnapError, StepError
from ranksnap.node.gpu import GATE_LIBRARY, Gpus
from ranksnap.toolchain import apt, native
from tests.cluster import wait_until
from tests.fakes.gpu import build_driver
from tests.gpu.ranks import JOBS, each_driver, round_trip


@pytest.fixture
def without_gate(tools):
    """The libraries of a job that the first release started."""
    others = (str(path) for path in sorted(tools.glob("preload/*.so")) if path.name != GATE_LIBRARY)
    preload = {"LD_PRELOAD": ":".join(others)}
    return lambda rank: preload


@each_driver
def test_the_drivers_lock_alone_lets_a_polling_thread_crash_the_rank(node, without_gate):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_polling.py", 1, environment=without_gate)
    with suppress(RanksnapError):
        for _ in range(10):
            round_trip(gpus, processes)
    assert ranks.children[0].wait(30) == -signal.SIGSEGV


@each_driver
def test_behind_the_gate_a_polling_rank_survives(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_polling.py", 1)
    for _ in range(3):
        round_trip(gpus, processes)
        ranks.make_progress()
    ranks.finish()
    assert len((ranks.folder / "losses.0").read_text().splitlines()) == 1


def build_routes(compiler, flag, driver, folder):
    program = folder / "gpu_routes"
    flags = ["-Wall", "-Wextra", "-Werror", flag, "-o", program]
    subprocess.run([compiler, *flags, JOBS / "gpu_routes.c", driver / "libcuda.so.1"], check=True)
    return program


@pytest.mark.parametrize("binding", ["-Wl,-z,lazy", "-Wl,-z,now", "-fno-plt", "-no-pie"])
def test_every_call_is_held_and_counted_however_it_was_found(fake, ranks, binding):
    holds_every_route(ranks, ranks.start(build_routes("cc", binding, fake.driver, ranks.folder), 1))


@pytest.mark.full
@pytest.mark.root
def test_every_call_is_held_and_counted_on_arm_too(ranks):
    compiler, folder = "aarch64-linux-gnu-gcc", ranks.folder
    cross = () if platform.machine() == "aarch64" else ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")
    apt.install(("qemu-user", *cross), print)
    make = ["make", f"CC={compiler}", f"OUT={folder}", f"BUILD={folder}"]
    subprocess.run(make, cwd=native.SOURCES / "gpu_gate", check=True)
    build_driver(compiler, folder)
    (folder / "gpus").touch()
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={folder}"]
    emulator += ["-E", f"LD_PRELOAD={folder / 'preload' / GATE_LIBRARY}"]
    emulator.append(str(build_routes(compiler, "-O1", folder, folder)))
    (script := folder / "emulate").write_text(f'#!/bin/sh\nexec {shlex.join(emulator)} "$@"\n')
    script.chmod(0o755)
    holds_every_route(ranks, ranks.start(script, 1, environment=lambda rank: {"LD_PRELOAD": ""}))


def holds_every_route(ranks, processes):
    routes = (ranks.folder / "routes").read_text().splitlines()

    def counts():
        return dict(zip(routes, struct.unpack("512Q", (ranks.folder / "counts").read_bytes()), strict=False))

    def close():
        (report,) = ranks.gate.close(processes, 20).values()
        return report.calls, counts()

    passed, before = close()
    for _ in range(3):
        ranks.make_progress()
    assert counts() == before
    ranks.gate.open(processes)
    wait_until(lambda: all(count > before[route] + 2 for route, count in counts().items()))
    passed_later, after = close()
    assert passed_later - passed == sum(after.values()) - sum(before.values())
    ranks.gate.open(processes)
    ranks.finish()


@each_driver
def test_a_thread_that_waits_in_the_driver_is_waited_for_and_named_if_it_is_late(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("device.read = lambda size: b'intact'")  # which would wait for the stream too
    ranks.do("enqueue(lambda: wait_for('go')); beside(lambda: call('cuCtxSynchronize'), lambda: note('out'))")

    def is_named():
        with pytest.raises(NotQuiet, match=r"^the GPU work of rank 0 .* within 0.2 s") as caught:
            gpus.lock(processes, 0.2)
        gpus.unlock(processes)
        ranks.make_progress()
        return "cuCtxSynchronize" in str(caught.value)

    wait_until(is_named)
    with ThreadPoolExecutor(1) as pool:
        trip = pool.submit(round_trip, gpus, processes)
        (ranks.folder / "go").touch()
        trip.result()
    wait_until((ranks.folder / "out").exists)
    ranks.finish()


@each_driver
def test_work_that_nobody_waits_for_is_drained_before_the_gate_closes(node):
    _, ranks, _ = node
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("device.read = lambda size: b'intact'; enqueue(lambda: wait_for('go'))")
    with pytest.raises(NotQuiet, match="the work on its streams"):
        ranks.gate.close(processes, 0.2)
    (ranks.folder / "go").touch()
    ranks.gate.close(processes, 20)
    ranks.gate.open(processes)
    ranks.finish()


@each_driver
def test_a_capture_runs_to_its_end_on_any_thread_and_is_not_spoilt(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("device.read = lambda size: b'intact'; stream = ctypes.c_void_p(2)")
    ranks.do("call('cuStreamBeginCapture_v2', stream, 0)")
    with pytest.raises(NotQuiet, match="a stream capture"):
        gpus.lock(processes, 0.2)
    gpus.unlock(processes)

    with ThreadPoolExecutor(1) as pool:
        trip = pool.submit(round_trip, gpus, processes)
        wait_until((ranks.control / "gate.hold").exists)
        ranks.make_progress()
        ranks.do("beside(lambda: make('cuEventCreate', 2), lambda: note('helped')); wait_for('helped')")
        ranks.do("call('cuStreamEndCapture', stream, ctypes.byref(ctypes.c_void_p()))")
        trip.result()
    ranks.finish()


@pytest.mark.parametrize(
    "work",
    [
        pytest.param("ctypes.CDLL('libnccl.so.2').ncclFakeProxiedWork(100)", id="NCCL's proxy"),
        pytest.param(
            "enqueue(lambda: wait_for('polled'));"
            "poll = lambda: (device.cuda.cuStreamQuery(None), time.sleep(0.005));"
            "beside(*[poll] * 100, lambda: note('polled'))",
            id="a thread that polls",
        ),
        pytest.param("enqueue(lambda: (time.sleep(0.5), make('cuEventCreate')))", id="a host callback"),
    ],
)
def test_calls_that_the_work_on_the_gpu_waits_for_pass_until_it_has_ended(gpus, ranks, work):
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do(work)
    round_trip(gpus, processes)
    ranks.finish()


def test_a_process_that_starts_to_use_cuda_behind_a_closed_gate_waits_for_it(gpus, ranks):
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("""
def fork():
    wait_for('closed')
    if not os.fork():
        call('cuInit', 0), note('initialised'), os._exit(0)
threading.Thread(target=fork).start()
""")
    gpus.lock(processes, 20)
    (ranks.folder / "closed").touch()
    wait_until(lambda: len(list(ranks.control.glob("gate.[0-9]*"))) == 2)
    gpus.checkpoint(processes)
    gpus.restore(processes, {})
    assert not (ranks.folder / "initialised").exists()
    gpus.unlock(processes)
    wait_until((ranks.folder / "initialised").exists)
    ranks.finish()


@each_driver
def test_threads_and_children_may_come_and_go_all_the_while(node):
    gpus, ranks, _ = node
    processes = ranks.start("gpu_puppet.py", 1)
    ranks.do("""
def churn():
    while True:
        beside(lambda: device.read(6), lambda: time.sleep(0.2))
        os.waitpid(os.fork() or os._exit(0), 0)
        time.sleep(0.02)
threading.Thread(target=churn, daemon=True).start()
""")
    for _ in range(3):
        ranks.make_progress()
        round_trip(gpus, processes)
    ranks.make_progress()


def test_a_gate_stays_closed_only_while_its_ranks_memory_is_off_the_gpu(fake, gpus, ranks):
    processes = ranks.start("gpu_polling.py", 2)
    gpus.lock(processes, 20)
    gpus.checkpoint(processes)
    fake.inject("restore", 0, "fail")
    with pytest.raises(StepError):
        gpus.restore(processes, {})
    with pytest.raises(RankLost, match="still checkpointed"):
        gpus.unlock(processes)
    ranks.make_progress(1)

    fake.clear()
    gpus.restore(processes, {})
    gpus.unlock(processes)
    ranks.finish()


def test_the_gate_opens_although_the_driver_cannot_be_asked(fake, gpus, ranks):
    processes = ranks.start("gpu_rank.py", 1)
    (fake.driver / "cuda-checkpoint").write_text("not a program")
    for step in (lambda: gpus.lock(processes, 20), lambda: gpus.unlock(processes)):
        with pytest.raises(StepError, match="cannot be read"):
            step()
    ranks.finish()


def test_a_rank_without_the_gate_is_saved_with_a_warning_unless_its_job_has_one(fake, ranks, without_gate):
    processes, gpus = (
        ranks.start("gpu_rank.py", 1, environment=without_gate),
        Gpus(fake.tools, gate=ranks.gate),
    )
    use = gpus.survey(processes)
    assert not use.problems and "an earlier release started it" in use.warnings[0]
    round_trip(gpus, processes)

    ranks.gate.expect()
    assert "pass on LD_PRELOAD" in gpus.survey(processes).problems[0]
    with pytest.raises(StepError, match=r"^rank 0 .* without ranksnap's gate"):
        gpus.lock(processes, 20)
    gpus.unlock(processes)
    assert fake.calls(0).count("lock") == 1
    ranks.finish()
