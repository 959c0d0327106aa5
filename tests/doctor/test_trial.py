"""`doctor --trial`, from the command line."""

import re
import signal

import psutil
import pytest

from ranksnap.model.trial import HOST_MIB
from tests.cluster import wait_until
from tests.doctor.trials import ALL_PASSED, ALWAYS, NOT_TRIED, ON_ONE_NODE, SMALL, trial
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu.ranks import Ranks


def flip(pid, address):
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        memory.seek(address)
        (byte,) = memory.read(1)
        memory.seek(address)
        memory.write(bytes([byte ^ 0x10]))


def middle_of(pid, least, path):
    """Of the process's smallest writable mapping that has so many bytes, and such a name."""
    with open(f"/proc/{pid}/maps") as maps:
        spans = re.findall(rf"^(\w+)-(\w+) rw.. \S+ \S+ \d+ *{path}$", maps.read(), re.M)
    ranges = (range(int(start, 16), int(end, 16)) for start, end in spans)
    found = min((span for span in ranges if len(span) >= least), key=len)
    return found[len(found) // 2]


@pytest.fixture
def fake(tmp_path, tools):
    return FakeGpu(tmp_path / "tools", like=tools)


def one_machine(new_cluster, **settings):
    (machine := new_cluster(node="here", **settings)).ranksnap("up")
    return machine


def test_it_passes_on_two_nodes_and_shows_what_they_lack_as_not_tried(lab, tmp_path):
    with trial(lab, "n1,n2", tmp_path, env={"AWS_SECRET_ACCESS_KEY": "kept-to-itself"}) as running:
        result = running.finish()
    assert (result.code, running.report["ok"]) == (0, True)
    lacking = dict.fromkeys(("GPU memory", "RDMA", "RDMA from GPU memory"), NOT_TRIED)
    assert running.results == dict.fromkeys(ALWAYS, ALL_PASSED) | lacking
    assert re.search(r"^RDMA( +not tried){5}$", result.stdout, re.M)
    assert re.search(r"^TCP +bandwidth +[\d.]+ .iB/s( +[\d.]+ .iB/s \([\d.]+x\)){2}$", result.stdout, re.M)
    done = [(operation["kind"], operation["state"]) for operation in running.report["operations"]]
    assert done == [
        (kind, "succeeded") for kind in ("checkpoint", "checkpoint", "restore", "migrate", "kill")
    ]
    assert not re.search(rf"{lab.state['token']}|kept-to-itself|secret", running.file.read_text())
    assert running.is_cleaned_up()


def test_a_byte_that_is_corrupted_on_the_host_or_a_gpu_fails_it_by_name(new_cluster, fake, tmp_path):
    with trial(one_machine(new_cluster, tools=fake.tools), "here", tmp_path, *SMALL, "--json") as running:
        running.await_line("checkpointing")
        first, second = (context.pid for context in fake.contexts())
        assert not {"RANKSNAP_TEMPORAL", "RANKSNAP_STORE"} & set(psutil.Process(first).environ())
        flip(first, middle_of(first, HOST_MIB << 20, ""))
        flip(second, middle_of(second, 8 << 20, r"\S+/memory/d\S+"))
        result = running.finish()
    assert (result.code, result.json["ok"], result.json) == (1, False, running.report)
    assert {check for check, row in running.rows.items() if row["causes"]} == {"host memory", "GPU 1 memory"}
    for check, rank, mib in (("host memory", 0, HOST_MIB), ("GPU 1 memory", 1, 8)):
        (cause,) = running.rows[check]["causes"]
        words = rf"rank {rank} on here: byte [\d,]+ of its {mib} MiB is (\w+), and should be (\w+)$"
        found, wanted = re.search(words, cause).groups()
        assert int(found, 16) ^ int(wanted, 16) == 0x10
    assert running.results["GPU 0 memory"] == ON_ONE_NODE
    assert running.is_cleaned_up()


@pytest.mark.full
def test_a_gpu_that_another_process_uses_is_left_alone(new_cluster, fake, tmp_path):
    fake.install(gpus=GPUS[:3])
    lab = new_cluster(tools=fake.tools).up("--nodes", 3)
    others = Ranks(tmp_path, fake.tools, fake.job_environment)
    try:
        others.start("gpu_rank.py", 1)
        before = fake.used_bytes(GPUS[0])
        with trial(lab, "n1,n2,n3", tmp_path, *SMALL) as running:
            running.await_line("checkpointing")
            assert fake.used_bytes(GPUS[0]) == before > 0
            assert running.finish().code == 0
    finally:
        others.close()
    assert [running.results[f"GPU {n} memory"] for n in range(3)] == [NOT_TRIED, ALL_PASSED, ALL_PASSED]
    assert "another process is using it" in running.rows["GPU 0 memory"]["reason"]


@pytest.mark.full
def test_a_checkpoint_that_fails_is_named_and_what_follows_is_not_tried(new_cluster, fake, tmp_path):
    fake.inject("checkpoint", 1, "fail")
    with trial(one_machine(new_cluster, tools=fake.tools), "here", tmp_path, *SMALL) as running:
        result = running.finish()
    assert result.code == 1
    assert list(running.results["the job runs"].values()) == [*["passed"] * 2, "failed", *["not tried"] * 2]
    assert running.results["host memory"]["checkpoint"] == "not tried"
    assert re.search(r"^failed +the job runs +checkpoint: .*cuda-checkpoint", result.stdout, re.M)
    assert running.is_cleaned_up()


@pytest.mark.full
def test_a_rank_that_dies_fails_it(lab, tmp_path):
    with trial(lab, "n1", tmp_path) as running:
        running.await_line("without ranksnap")
        wait_until(running.ranks)
        wait_until(lambda: len(running.processes()) == 2)
        running.ranks()[0].kill()
        result = running.finish()
    assert (result.code, "rank 0 ended by signal 9" in result.stdout) == (1, True)
    assert running.is_cleaned_up()


@pytest.mark.parametrize(
    ("number", "when"),
    [
        (signal.SIGINT, "without ranksnap"),
        pytest.param(signal.SIGINT, "stopping", marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, "swapping", marks=pytest.mark.full),
    ],
)
def test_it_cleans_up_when_it_is_interrupted(lab, tmp_path, number, when):
    with trial(lab, "n1,n2", tmp_path) as running:
        running.await_line(when)
        wait_until(running.processes)
        running.command.send_signal(number)
        assert running.finish().code == 130
    assert (running.report["trial"]["state"], running.results["TCP"]["swap"]) == ("cancelled", "not tried")
    assert not any(row["causes"] for row in running.rows.values())
    assert running.is_cleaned_up()


@pytest.mark.full
def test_it_cleans_up_when_its_command_is_killed(lab, tmp_path):
    with trial(lab, "n1", tmp_path) as running:
        running.await_line("stopping")
        assert not running.is_cleaned_up()
    wait_until(running.is_cleaned_up, "the clean-up", 180)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--trial", "n1,n1"), "named twice"),
        (("--trial", "n1,$(id)"), "not a valid name"),
        (("--trial", ""), "not a valid name"),
        (("--trial", "n1", "--gpu-mib", 1), "bad gpu mib"),
        (("--trial", "n1", "--cluster"), "a check of its own"),
        (("--trial", "n1", "--report", "/nonexistent/report.json"), "cannot be written"),
        (("--gpu-mib", 8), "need --trial"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(lab, tmp_path, options, words):
    result = lab.ranksnap("doctor", *options, check=False, cwd=tmp_path)
    assert (result.code, words in result.stderr) == (2, True), result


@pytest.mark.full
def test_a_node_that_is_silent_or_starts_nothing_from_afar_fails_it(new_cluster, tmp_path):
    machine = one_machine(new_cluster, remote_launch=False)
    for node, words in (
        ("here", "RANKSNAP_REMOTE_LAUNCH"),
        ("absent", "the agent on absent does not answer"),
    ):
        result = machine.ranksnap("doctor", "--trial", node, check=False, cwd=tmp_path)
        assert (result.code, words in result.stdout) == (1, True), result
    assert len(list(tmp_path.glob("ranksnap-trial-*.json"))) == 2


@pytest.mark.gpu
@pytest.mark.alone
def test_it_passes_on_a_real_gpu(new_cluster, tmp_path):
    with trial(one_machine(new_cluster), "here", tmp_path) as running:
        assert running.finish().code == 0
    assert [running.results[check] for check in (*ALWAYS, "GPU 0 memory")] == [ON_ONE_NODE] * 5
    assert running.is_cleaned_up()
