"""`run`, the agent, a keeper and init may each be of the first release. These are that release's frames.

They are written out by hand, and read as it reads them: by which keys they have.
"""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from ranksnap.node.agent.waiting import Run
from ranksnap.node.keeper.handle import Handle
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import Caller
from ranksnap.node.sandbox import init_protocol
from ranksnap.node.state import run_protocol
from ranksnap.node.state.keeper_protocol import Launch, Stop

KEEPER = "0123456789abcdef"
CALLER = {
    **{"pid": None, "uid": 0, "gid": 0, "groups": [], "cgroups": [], "limits": [], "cpus": [], "nice": 19},
    **{"umask": 18, "no_new_privileges": False, "capabilities": 0, "container": False},
}


def send(sock, message, fds=(), kind=0):
    data = json.dumps(message).encode()
    socket.send_fds(sock, [struct.pack("!BI", kind, len(data)) + data], fds)


def heard(sock, limit=wire.MAX_FRAME):
    return wire.receive(sock, limit).json()


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(60)
        yield ours, theirs


@contextmanager
def run_calling(folder, *options):
    """Gives the real command, its connection to an agent that is the test, and that agent's listener."""
    command = [sys.executable, "-m", "ranksnap", "run", "--job=a", *options, "true"]
    env = os.environ | {"RANKSNAP_NODE_DIR": str(folder), "RANKSNAP_CONFIG": os.devnull}
    with ExitStack() as stack:
        listener = stack.enter_context(wire.listen(folder / "agent.sock", 0o600))
        listener.settimeout(60)
        run = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        stack.enter_context(run)
        stack.callback(run.kill)
        yield run, stack.enter_context(listener.accept()[0]), listener


def test_run_follows_a_released_agent_and_keeper_from_a_restore_to_a_failed_stop(tmp_path):
    with run_calling(tmp_path, "--restore", "--checkpoint-on=TERM") as (run, agent, listener):
        assert set(heard(agent)) == {
            *("job", "size", "node", "detach", "argv", "env", "cwd", "includes", "index", "others"),
            *("restore_wait", "periodic"),
            "own_gpu_memory",  # which a released agent ignores
        }
        send(agent, {"note": "it waits.", "waiting": True, "early": False})
        send(agent, {"note": None, "waiting": False, "early": False})
        with open(os.devnull, "w") as job_input:
            send(agent, {"warning": "it starts.", "keeper": KEEPER}, [job_input.fileno()])
        assert [run.stderr.readline() for _ in "12"] == ["ranksnap: it waits.\n", "ranksnap: it starts.\n"]

        run.send_signal(signal.SIGTERM)
        with listener.accept()[0] as second:
            request = wire.receive(second)
            assert (request.kind, request.json()) == (3, {"job": "a", "keeper": KEEPER})
            send(second, {"error": "no room"})
        assert heard(agent, limit=64) == {"signal": 15, "unsaved": True}
        run.send_signal(signal.SIGUSR1)
        assert heard(agent, limit=64) == {"signal": 10}

        send(agent, {"exit": 137, "reason": "killed"})
        assert run.wait(60) == 137
        assert run.stderr.read().endswith("gets the signal: no room\nranksnap: job a was killed.\n")


@pytest.mark.parametrize(
    ("message", "code", "said"),
    [({"error": "no."}, 1, "ranksnap: no.\n"), ({"warning": None}, 0, "")],
    ids=["refused", "on another node"],
)
def test_a_detached_run_understands_a_released_agent(tmp_path, message, code, said):
    with run_calling(tmp_path, "--detach") as (run, agent, _):
        heard(agent)
        send(agent, message)
        assert (run.wait(60), run.stderr.read()) == (code, said)


def test_a_released_agents_empty_answer_to_a_stop_is_no_error(pair):
    send(pair[1], {})
    assert run_protocol.notice(wire.receive(pair[0])) == {"kind": "done"}


def test_a_released_run_finds_the_keys_that_it_goes_by_and_no_others(pair):
    run, connection = pair
    Run(None, None, connection).tell("it waits.", waiting=True)
    handle = Handle(connection, KEEPER, detach=True)
    handle.report_failure("no.")
    handle.report_end("stopped", None)
    handle.attach(SimpleNamespace(streams=mock.MagicMock()), "it starts.")
    assert [{key: value for key, value in heard(run).items() if key != "kind"} for _ in range(4)] == [
        {"note": "it waits.", "waiting": True, "early": False},
        {"error": "no."},
        {"exit": 75, "reason": "stopped"},
        {"warning": "it starts.", "keeper": KEEPER},
    ]


@pytest.mark.parametrize(
    ("typed", "record"),
    [(run_protocol.LaunchRequest, Launch), (run_protocol.StopRequest, Stop), (init_protocol.User, Caller)],
)
def test_a_message_has_the_fields_of_the_record_at_its_other_end(typed, record):
    assert set(typed.__annotations__) == set(record.model_fields) - {
        "container",
        "user_namespace",
        "network",
        "pod",
        "born",
    }


@pytest.mark.parametrize(
    ("message", "kind"),
    [({}, "done"), ({"code": 2}, "done"), ({"exit": 0}, "exit"), ({"error": "no"}, "error")],
)
def test_a_keeper_understands_a_released_init(pair, message, kind):
    send(pair[1], message)
    assert init_protocol.report(wire.receive(pair[0])) == message | {"kind": kind}


@pytest.mark.root
def test_init_obeys_a_released_keeper(pair):
    """Init ends when the socket closes."""
    keeper, theirs = pair

    def answer():
        return {key: value for key, value in heard(keeper).items() if key != "kind"}

    def spawn(verb, *argv):
        order = {"verb": verb, "caller": CALLER, "filters": [], "argv": argv, "env": {}, "cwd": "/"}
        with open(os.devnull, "r+") as nothing:
            send(keeper, order, [nothing.fileno()] * 3)
        return answer()

    send(keeper, {"container": False})
    command = [sys.executable, "-m", "ranksnap.node.init", str(theirs.fileno())]
    assert int(subprocess.run(command, pass_fds=[theirs.fileno()], stdout=subprocess.PIPE).stdout)
    assert answer() == {}
    assert spawn("run", "/bin/sh", "-c", "exit 3") == {"code": 3}
    assert list(spawn("run", "/nonexistent")) == ["error"]
    for order in (
        {"verb": "before restore", "pids": [2]},
        {"verb": "forbid links"},
        {"verb": "after restore"},
    ):
        send(keeper, order)
        assert answer() == {"code": 0}
    assert spawn("start", "/bin/sh", "-c", "exit 7") == {"code": 0}
    assert answer() == {"exit": 7}
