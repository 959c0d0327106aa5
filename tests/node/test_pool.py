"""The keeper copies the processes' pages into a pool, each once, and the agent makes CRIU's files of them."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.criu import pages, snapshot
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.linux import memory, processes
from tests.cluster import wait_until
from tests.exchange import JOBS, LabJob
from tests.node.forked import Forked

pytestmark = pytest.mark.root

MIB, WORKERS = 16, 4


@pytest.fixture
def job(tools, tmp_path):
    with Forked(tools, tmp_path) as job:
        yield job.start(MIB, WORKERS)


def differences(job, one, other):
    """The addresses at which two images' pages differ, but for the kernel's note of each thread's CPU."""
    images, found = CriuFolder(job.tools, one.criu), []
    assert {file.name for file in one.criu.iterdir()} == {file.name for file in other.criu.iterdir()}
    for table in one.criu.glob("pagemap-*.img"):
        assert table.read_bytes() == (other.criu / table.name).read_bytes()
        number, runs = pages.listed(images, table.name)
        ours, theirs = (np.fromfile(image.criu / pages.name_of(number), np.uint8) for image in (one, other))
        core = table.name.replace("pagemap", "core")
        notes = [c.thread_core.rseq_entry.rseq_abi_pointer for c in images.read(core, "core_entry")]
        for offset in np.flatnonzero(ours != theirs)[:100].tolist():
            address = next(r.address + offset - r.offset for r in runs if offset < r.offset + r.size)
            if not any(0 <= address - note < 32 for note in notes):
                found.append((table.name, hex(address)))
    return found


def test_the_image_is_the_one_that_criu_writes_and_shared_pages_are_copied_once_and_stay_shared(job):
    plain, before = job.dump("plain", pooled=False), job.kib()
    pooled = job.dump("pooled", pooled=True)
    assert job.kib() < before * 1.05
    assert before * 0.9 < pooled.pool.file.stat().st_size >> 10 < before * 1.3
    assert sum(file.stat().st_size for file in pooled.criu.glob("pages-*.img")) < 1 << 20

    job.namespaces.close()
    with ThreadPoolExecutor() as threads:  # as the upload and the rehearsal do
        list(threads.map(lambda _: pooled.pool.empty(), range(2)))
    assert differences(job, plain, pooled) == []
    assert os.listdir(pooled.folder) == ["criu"]


@pytest.mark.parametrize("look", [0, 1])
def test_a_frame_that_two_pages_had_in_turn_does_not_make_them_one(job, monkeypatch, look):
    table, looks = memory.table, {}

    def all_in_one_frame(pid, numbers):
        looks[pid] = looks.get(pid, -1) + 1
        return np.full(len(numbers), -(1 << 63) + 1) if looks[pid] == look else table(pid, numbers)

    plain = job.dump("plain", pooled=False)
    monkeypatch.setattr(memory, "table", all_in_one_frame)
    (pooled := job.dump("pooled", pooled=True)).pool.empty()
    assert differences(job, plain, pooled) == []


def test_processes_that_are_continued_before_the_copy_do_not_run_and_one_that_is_killed_is_named(job):
    plain, ranks = job.dump("plain", pooled=False), job.ranks()

    def carry_on():
        (job.folder / "go").touch()
        processes.send_signal((rank.pid for rank in ranks), signal.SIGCONT)
        assert {processes.state(rank.pid) for rank in ranks} == {"t"}
        (job.folder / "go").unlink()

    def kill():
        os.kill(ranks[-1].pid, signal.SIGKILL)
        wait_until(lambda: not processes.alive(ranks[-1]))

    (pooled := job.dump("pooled", True, carry_on)).pool.empty()
    assert differences(job, plain, pooled) == []
    with pytest.raises(StepError, match=rf"pid {ranks[-1].pid}\b.* died during the dump"):
        job.dump("spoilt", True, kill)


def test_too_little_memory_is_left_to_criu_and_a_pool_that_fills_is_an_error_that_the_job_survives(
    job, monkeypatch
):
    def shrink():
        subprocess.run(["mount", "-o", "remount,size=4m", job.folder / "full/pool"], check=True)

    with pytest.raises(StepError, match=r"cannot copy the memory of .* run out of memory"):
        job.dump("full", True, shrink)
    pool = job.dump("pooled", pooled=True).pool
    monkeypatch.setattr(memory, "free", lambda: MIB << 20)
    assert snapshot.obstacle(job.ranks(), pool).endswith(f"and {MIB} MiB are free")

    job.finish()


def test_workers_that_have_diverged_get_every_byte_back(lab, new_job):
    job = new_job(LabJob)
    command = ["python3", lab.put(JOBS / "forked.py"), job.folder, MIB, WORKERS]
    lab.start(job.name, {"n1": command})
    wait_until((job.folder / "ready").exists)
    for stop in (False, True):
        saved = job.do("checkpoint", stop=stop)
        assert saved.rehearsed and [step.note for step in saved.steps if step.step == "dump"] == [""]
    job.do("restore", node_map={"n1": "n2"})
    (job.folder / "go").touch()
    assert job.exit_codes() == [0], job.output()
