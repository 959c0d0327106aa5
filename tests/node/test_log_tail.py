"""Following a log gives every byte once, or says that some are missing."""

import pytest

from ranksnap.model.nodes import LogOrder
from ranksnap.node.sandbox import streams
from ranksnap.node.state.log_tail import read_since
from ranksnap.temporal import logs


@pytest.fixture
def log(tmp_path):
    return tmp_path / "output.log"


def write(log, data, *, start_again=False):
    if start_again:
        log.replace(streams.older_part(log))
    with log.open("ab") as file:
        file.write(data)


def test_a_reader_follows_a_log_that_is_started_again(log):
    tail = read_since(log, "", growing=True)
    assert tail == (b"", "", False)
    for data, start_again in ((b"one ", False), (b"", False), (b"two ", False), (b"three ", True)):
        write(log, b"+" * start_again)
        write(log, data, start_again=start_again)
        tail = read_since(log, tail.mark, growing=True)
        assert (tail.data, tail.skipped) == (b"+" * start_again + data, False)
    write(log, b"a longer four ", start_again=True)
    write(log, b"a longer five ", start_again=True)
    assert read_since(log, tail.mark, growing=True)[::2] == (b"a longer four a longer five ", True)


def test_half_a_character_waits_for_its_other_half_unless_the_job_has_ended(log):
    write(log, "a€".encode()[:-1])
    tail = read_since(log, "", growing=True)
    assert (tail.data, read_since(log, tail.mark, growing=False).data) == (b"a", "€".encode()[:-1])
    write(log, "€".encode()[-1:])
    assert read_since(log, tail.mark, growing=True).data.decode() == "€"


def test_the_whole_log_from_an_older_agent_is_cut_by_the_server():
    order = LogOrder(keeper="k", blob="logs/1/k", after="")
    first, mark = logs._unpacked("n1", order, b"one ")
    second, _ = logs._unpacked("n1", order.replace(after=mark), b"one two ")
    assert (first.text, second.text, second.error) == ("one ", "two ", None)
    assert "missing" in logs._unpacked("n1", order.replace(after=mark), b"x")[0].error
