"""`./dev demo`, as a newcomer runs it."""

import subprocess
import sys

import pytest

from ranksnap.lab.demo import Demo

pytestmark = pytest.mark.root


def demo(*options):
    done = subprocess.run(
        [sys.executable, "-m", "ranksnap.lab.demo", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.full
def test_the_quick_demo_moves_a_tcp_job():
    output = demo("--quick")
    assert "10.77.0.3:7400" in output and "messages arrived once, and in order" in output
    assert "ib_write_bw" not in output


@pytest.mark.full
@pytest.mark.alone
def test_the_whole_demo_prints_the_steps_the_pause_the_bandwidth_and_the_audit_trail():
    output = demo().partition("ib_write_bw")[2]
    for words in ("drain", "pause:", "over RDMA", "after (", "checkpoint_committed", "job_restored"):
        assert words in output


def test_a_demo_that_fails_shows_what_its_nodes_last_said(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/n1.log").write_text("Kernel panic")
    with pytest.raises(SystemExit, match="failed: no answer"):
        Demo(tmp_path).fail("no answer")
    assert "Kernel panic" in capsys.readouterr().out
