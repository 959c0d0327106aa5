"""The keeper, and not CRIU, puts most of a large process's pages back."""

import os

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.criu import pages, refill
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.linux import memory, processes
from tests.cluster import wait_until
from tests.node.forked import Forked

pytestmark = pytest.mark.root


@pytest.fixture
def job(tools, tmp_path):
    with Forked(tools, tmp_path) as job:
        yield job


def files(image):
    return {file.name: hash(file.read_bytes()) for file in image.criu.glob("*.img")}


def test_criu_fills_little_of_a_large_process_and_the_image_is_left_as_it_was(job):
    image = job.start(48, workers=0).save()
    whole, saved, by_criu = job.kib(), files(image), []

    def measure(pids):
        by_criu.extend(int(processes.read_status(pid).get("RssAnon", "0 kB")[:-3]) for pid in pids)

    job.make_way(image)
    job.restore(image, measure)
    assert max(by_criu) < whole / 4 and files(image) == saved
    job.finish()


def test_a_process_whose_thread_was_in_an_rseq_section_is_left_to_criu(job):
    image = job.start(48, workers=0).save()
    images = CriuFolder(job.tools, image.criu)
    (core,) = images.read(f"core-{(pid := job.ranks()[-1].job_pid)}.img", "core_entry")
    number, runs = pages.listed(images, f"pagemap-{pid}.img")
    field = core.thread_core.rseq_entry.rseq_abi_pointer + 8
    with (image.criu / pages.name_of(number)).open("r+b") as file:
        file.seek(next(r.offset + field - r.address for r in runs if 0 <= field - r.address < r.size))
        file.write(b"anywhere")
    saved = files(image)
    with refill.withholding(job.tools, image.criu):
        assert files(image) == saved


def test_a_file_that_is_cut_short_fails_the_restore_and_nothing_runs(job):
    image = job.start(48, workers=0).save()
    largest = max(image.criu.glob("pages-*"), key=os.path.getsize)
    job.make_way(image)
    with pytest.raises(StepError, match="cannot put the job's memory back: No data"):
        job.restore(image, lambda _: os.truncate(largest, 1 << 20))
    wait_until(lambda: not job.ranks())


def test_workers_share_their_parents_pages_again_and_rseq_areas_are_the_kernels(job, monkeypatch):
    image = job.start(16, workers=2).save()
    images, load, written = CriuFolder(job.tools, image.criu), memory.load, set()
    areas = {core.thread_core.rseq_entry.rseq_abi_pointer for core in images.read("core-*.img", "core_entry")}

    def noting(pid, pages, *source):
        written.update(pages.tolist())
        load(pid, pages, *source)

    job.make_way(image)
    job.restore(image)
    by_criu = job.kib()
    monkeypatch.setattr(memory, "load", noting)
    monkeypatch.setattr(refill, "_LEAST_BYTES", 0)
    monkeypatch.setattr(refill, "_MOST_LEFT", 0.999)
    job.make_way(image)
    job.restore(image)
    assert written and not written & {area // memory.PAGE for area in areas}
    assert job.kib() < by_criu * 1.05
    job.finish()
