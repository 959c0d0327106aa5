"""The verbs library, where no device is needed. `tests/rdma` runs it on Soft-RoCE."""

import os
import re
import subprocess
import sys

import pytest

from ranksnap.model.errors import NotQuiet, StepError
from ranksnap.model.rdma import DrainReport
from ranksnap.node.linux.processes import descriptors
from ranksnap.node.ranks.control import Channel
from ranksnap.node.ranks.rdma import Verbs, devices, steps
from ranksnap.node.ranks.rdma.packing import pack, unpack
from tests.cluster import wait_until
from tests.native.verbs_rig import HERE, Driver, build_provider, compile_c, with_library_sources, write_sysfs

# Exports that need no wrapper: they take no object, read only its public part, or take one that
# the library never gives out.
_NEEDS_NO_WRAPPER = re.compile(
    r".*_str|.*_(from|to)_kern|.*rate.*|ibv_(do|dont)fork_range|ibv_fork_init|ibv_is_fork_initialized"
    r"|ibv_get_sysfs_path|ibv_read_sysfs_file|ibv_get_device_name|ibv_ack_(async_event|cq_events)"
    r"|ibv_unimport_dm|ibv_dm_.*|ibv_dealloc_dmah|ibv_free_buf|ibv_export_buf_.*"
    r"|ibv_(destroy|inc|read|set)(_err)?_comp_cntr"
)


@pytest.fixture(autouse=True)
def null_device(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_SYSFS", write_sysfs(tmp_path / "sysfs"))


@pytest.fixture
def library(tools):
    return tools / "preload/libranksnap_verbs.so"


@pytest.fixture
def program(tmp_path, library):
    build_provider(tmp_path)
    compile_c("-o", tmp_path / "driver", HERE / "verbs_driver.c", library)
    return tmp_path / "driver"


@pytest.fixture
def driver(tmp_path, program):
    with Driver(tmp_path, [program]) as driver:
        yield driver


def _symbols(path, *options):
    return subprocess.check_output(["nm", "-D", "--format=just-symbols", *options, path], text=True).split()


def _python(library, code, **environment):
    environment = {**os.environ, "LD_PRELOAD": library, **environment}
    return subprocess.check_output(
        [sys.executable, "-c", f"import ctypes, os; {code}"], env=environment, text=True
    )


def test_every_export_of_libibverbs_that_takes_an_object_is_wrapped(library):
    installed = subprocess.check_output(["cc", "-print-file-name=libibverbs.so.1"], text=True).strip()
    public = {s.split("@")[0] for s in _symbols(installed, "--defined-only") if "@@IBVERBS_1" in s}
    wrapped = set(_symbols(library, "--defined-only"))
    assert "ibv_create_qp" in public
    assert {name for name in public - wrapped if not _NEEDS_NO_WRAPPER.fullmatch(name)} == set()


def test_it_is_inert_in_a_process_that_uses_no_verbs(library, tmp_path):
    code = "print(len(os.listdir('/proc/self/task')), 'libibverbs' in open('/proc/self/maps').read())"
    assert _python(library, code, RANKSNAP_CONTROL=tmp_path) == "1 False\n"


def test_a_look_up_on_a_handle_finds_the_wrapper(library):
    code = (
        "real, ours = ctypes.CDLL('libibverbs.so.1'), ctypes.CDLL(os.environ['LD_PRELOAD']);"
        "address = lambda function: ctypes.cast(function, ctypes.c_void_p).value;"
        "print(address(real.ibv_open_device) == address(ours.ibv_open_device),"
        "      hasattr(ctypes.CDLL('libm.so.6'), 'ibv_open_device'))"
    )
    assert _python(library, code) == "True False\n"


def test_gdrcopy_is_absent_inside_a_job_and_only_there(library, tmp_path):
    (tmp_path / "gdr.c").write_text("long gdr_open(void) { return 7; }")
    gdrcopy = tmp_path / "libgdrapi.so.2"
    compile_c("-shared", "-Wl,-soname,libgdrapi.so.2", "-o", gdrcopy, tmp_path / "gdr.c")
    code = f"print(ctypes.CDLL('{gdrcopy}').gdr_open())"
    assert (_python(library, code), _python(library, code, RANKSNAP_CONTROL=tmp_path)) == ("7\n", "0\n")


def test_a_program_with_a_sanitizer_that_looks_up_its_own_functions_starts(library, tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 7; }")
    compile_c("-fsanitize=thread", "-o", tmp_path / "main", tmp_path / "main.c")
    assert subprocess.call(["setarch", "-R", "env", f"LD_PRELOAD={library}", tmp_path / "main"]) == 7


@pytest.mark.parametrize("sanitizers", [pytest.param("address,undefined", marks=pytest.mark.full), "thread"])
@pytest.mark.parametrize("rounds", [12, pytest.param(300, marks=pytest.mark.full)])
def test_threads_lose_nothing_over_checkpoints_and_restores(tmp_path, sanitizers, rounds):
    build_provider(tmp_path, f"-fsanitize={sanitizers}")
    program = with_library_sources("verbs_driver.c", tmp_path / "driver", sanitizers)
    # ThreadSanitizer cannot cope with the address layouts of recent kernels.
    with Driver(tmp_path, ["setarch", "-R", program], TSAN_OPTIONS="halt_on_error=1") as driver:
        driver.tell("stream")
        for round_ in range(rounds):
            driver.wait_for_progress()
            assert driver.pause().sent
            if round_ % 3:
                driver.restore()
            driver.verbs.release(driver.processes)
        driver.wait_for_progress()


@pytest.mark.parametrize("rounds", [20_000, pytest.param(2_000_000, marks=pytest.mark.full)])
def test_mutated_tables_and_requests_do_no_harm(tmp_path, rounds):
    program = with_library_sources("verbs_fuzz.c", tmp_path / "fuzz", "address,undefined")
    environment = {"RANKSNAP_CONTROL": tmp_path, "ASAN_OPTIONS": "detect_leaks=0"}
    accepted = int(subprocess.check_output([program, "1", str(rounds)], env=environment))
    assert rounds // 2 < accepted < rounds * 5 // 2


def test_every_step_may_be_repeated(driver):
    driver.verbs.release(driver.processes)
    driver.tell("stream")
    driver.wait_for_progress()
    assert driver.pause().ranks == driver.pause().ranks == 1
    driver.tell("restore")
    tables = [driver.verbs.rebuild(driver.processes)]
    assert driver.verbs.rebuild(driver.processes) == tables[0]
    for step in (lambda p: driver.verbs.connect(p, tables), driver.verbs.release):
        step(driver.processes)
        step(driver.processes)
    driver.wait_for_progress()


def test_a_rank_that_starts_after_the_seal_waits_and_is_restored(tmp_path, program):
    (tmp_path / "ctl").mkdir()
    Verbs(tmp_path / "ctl").drain([], 30)
    driver = Driver(tmp_path, [program])
    try:
        wait_until(lambda: Channel(tmp_path / "ctl", "verbs").ask(driver.processes, "survey", timeout=30))
        driver.verbs.deregister_gpu_memory(driver.processes)
        driver.verbs.connect(driver.processes, [driver.verbs.rebuild(driver.processes)])
    finally:
        driver.verbs.release(driver.processes)
    with driver:
        driver.tell("stream")
        driver.wait_for_progress()


def test_only_a_device_file_that_the_library_does_not_know_is_a_problem(driver, monkeypatch):
    known = next(fd for fd, path in descriptors(driver.child.pid) if fd > 2 and path == "/dev/null")
    files = [(known, "/dev/infiniband/uverbs0"), (900, "/dev/infiniband/uverbs1"), (901, "/dev/zero")]
    monkeypatch.setattr(steps, "descriptors", lambda _: files)
    (problem,) = driver.verbs.survey(driver.processes).problems
    assert "opened /dev/infiniband/uverbs1 behind" in problem
    files[1] = (900, "/dmabuf:")
    (problem,) = driver.verbs.survey(driver.processes).problems
    assert "has a dma-buf open" in problem


def test_the_seal_waits_for_a_message_that_a_peer_has_counted(driver):
    driver.tell("measure")
    ((address, packed),) = driver.verbs.drain(driver.processes, 30).sent
    ((qp, peer, count),) = unpack(packed, 3)
    assert count == 1000
    one_more = DrainReport(ranks=1, sent=((address, pack([(qp, peer, count + 1)])),))
    with pytest.raises(NotQuiet, match=f"queue pair {qp:#x} on null0 has yet to see 1 messages"):
        driver.verbs.seal(driver.processes, [one_more], 0.05)


def test_a_restored_rank_is_not_released_onto_placeholders(driver):
    driver.pause()
    driver.tell("restore")
    with pytest.raises(StepError, match=r"driver \(pid \d+ on n1\): .* not been rebuilt"):
        driver.verbs.release(driver.processes)


def test_a_node_without_a_matching_device_says_so(driver, tmp_path, monkeypatch):
    driver.pause()
    driver.tell("restore")
    monkeypatch.setattr(devices, "_SYSFS", write_sysfs(tmp_path / "other", link="InfiniBand"))
    with pytest.raises(StepError, match="null0"):
        driver.verbs.rebuild(driver.processes)


def test_sends_wait_for_keys_when_a_node_with_gpu_memory_resumes_alone(driver):
    driver.tell("stream")
    driver.wait_for_progress()
    report = driver.verbs.drain(driver.processes, 30)
    driver.verbs.seal(driver.processes, [report, DrainReport(ranks=1, gpu_memory=True)], 30)
    driver.verbs.release(driver.processes)
    assert driver.verbs.drain(driver.processes, 30).sent == report.sent
    driver.verbs.release(driver.processes)
    driver.verbs.connect(driver.processes, [driver.verbs.register_gpu_memory(driver.processes)])
    driver.wait_for_progress()


def test_gpu_memory_that_the_drain_did_not_report_makes_the_seal_try_again(driver, monkeypatch):
    report, rows = driver.verbs.drain(driver.processes, 30), steps.rows
    registered = [(driver.processes[0], "1", ())]
    monkeypatch.setattr(steps, "rows", lambda a, kind: registered if kind == "gpu" else rows(a, kind))
    with pytest.raises(NotQuiet, match="registered its first GPU memory during the drain"):
        driver.verbs.seal(driver.processes, [report], 30)
    driver.verbs.seal(driver.processes, [report, DrainReport(ranks=1, gpu_memory=True)], 30)
