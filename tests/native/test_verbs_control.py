"""Both ends of the control channel, against each other."""

import select
import socket
import subprocess

import pytest

from ranksnap.model.errors import NotQuiet, StepError
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Answer, Channel
from tests.cluster import wait_until
from tests.native.verbs_rig import HERE, NATIVE, compile_c


def process(pid):
    return Process(node="n1", pid=pid, job_pid=pid, name="train")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("control") / "rank"
    compile_c(f"-I{NATIVE}/control", "-o", path, HERE / "verbs_control_rank.c", NATIVE / "control/control.c")
    return path


@pytest.fixture
def channel(tmp_path):
    return Channel(tmp_path, "test")


@pytest.fixture
def launch(program, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return lambda: subprocess.Popen([program], env={"RANKSNAP_CONTROL": tmp_path}, **pipes)


@pytest.fixture
def ranks(launch):
    with launch() as parent:
        yield [process(int(parent.stdout.readline())) for _ in range(2)]


def test_a_parent_and_its_forked_child_each_answer(channel, ranks):
    body = "".join(f"{number}\n" for number in range(100_000))
    answers = channel.ask([*ranks, process(1)], "echo", body, timeout=30)
    assert answers == [Answer(rank, body, version=4) for rank in ranks]


@pytest.mark.parametrize(
    ("verb", "timeout", "kind", "words"),
    [
        ("busy", 30, NotQuiet, "a b"),
        ("new", 30, StepError, r"\(version 4\) is too old"),
        ("hang", 0.2, StepError, "did not answer"),
    ],
)
def test_an_error_names_every_process(channel, ranks, verb, timeout, kind, words):
    with pytest.raises(StepError, match=words) as raised:
        channel.ask(ranks, verb, "a\x1bb", timeout=timeout)
    assert raised.type is kind
    assert all(str(rank) in str(raised.value) for rank in ranks)


def test_a_process_waits_at_a_closed_gate_and_answers_meanwhile(channel, launch):
    channel.close_gate()
    with launch() as rank:
        try:
            wait_until(lambda: channel.ask([process(rank.pid)], "echo", timeout=30), "an answer")
            assert not select.select([rank.stdout], [], [], 0.1)[0]
        finally:
            channel.open_gate()
        assert int(rank.stdout.readline()) == rank.pid


def test_stale_sockets_and_links_are_passed_over(channel, ranks, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "test.1"))
    (tmp_path / "test.2").symlink_to(f"test.{ranks[0].pid}")
    assert channel.ask([process(1), process(2)], "echo", timeout=30) == []


def test_a_link_in_place_of_a_file_is_neither_read_nor_written_through(channel, tmp_path):
    (tmp_path / "other").write_text("kept")
    (tmp_path / "test.ids").symlink_to("other")
    assert channel.read("ids") is None
    channel.write("ids", b"new")
    assert (channel.read("ids"), (tmp_path / "other").read_text()) == (b"new", "kept")
