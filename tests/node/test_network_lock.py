"""The TCP lock, in a network namespace of the test's own."""

import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ranksnap.model.errors import StepError
from ranksnap.model.host import Endpoint, TcpSocket
from ranksnap.node.linux import syscalls
from ranksnap.node.linux.network_lock import NetworkLock
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run

pytestmark = pytest.mark.root


def in_own_network(work):
    def enter():
        syscalls.unshare(syscalls.CLONE_NEWNET)
        run("ip", "link", "set", "lo", "up")
        with ExitStack() as stack:
            work(stack.enter_context)

    apt.install(["iproute2", "nftables"], print)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter).result()


def end(name):
    return Endpoint(ip=name[0], port=name[1])


def is_silent(receiver):
    return not select.select([receiver], [], [], 0.1)[0]


@pytest.mark.parametrize(("family", "ip"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_it_silences_its_own_connections_both_ways_and_keeps_new_ones_from_its_listeners(family, ip):
    def check(keep):
        bound, anywhere, free = (keep(socket.create_server((at, 0), family=family)) for at in (ip, "", ip))

        def call(listener, mark=0):
            caller = keep(socket.socket(family))
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            caller.settimeout(0)
            caller.connect_ex((ip, listener.getsockname()[1]))
            caller.settimeout(60)
            return caller

        (ours, peer), (other, others_peer) = ((call(bound), keep(bound.accept()[0])) for _ in range(2))
        flow = TcpSocket(local=end(ours.getsockname()), peer=end(ours.getpeername()))
        many = [flow.replace(peer=Endpoint(ip=ip, port=port)) for port in range(1, 5000)]
        listeners = [TcpSocket(local=end(each.getsockname())) for each in (bound, anywhere)]
        lock = NetworkLock()
        lock.take([TcpSocket(local=end(free.getsockname()))])
        lock.take([*many, flow, *listeners])
        assert f"{ip} . {flow.local.port} . {ip} . {flow.peer.port}" in run("nft", "list", "ruleset")

        for sender in (ours, peer, other):
            sender.send(b"x")
        for listener in (bound, anywhere, free):
            call(listener)
        assert others_peer.recv(1) == b"x"
        keep(free.accept()[0])
        assert all(map(is_silent, (ours, peer, bound, anywhere)))
        call(bound, mark=0xC114)  # as CRIU's packets are
        keep(bound.accept()[0])

        lock.release()
        assert (ours.recv(1), peer.recv(1)) == (b"x", b"x")
        assert run("nft", "list", "ruleset") == ""

    in_own_network(check)


def test_what_the_kernel_refuses_is_an_error(monkeypatch):
    def check(_):
        monkeypatch.setattr("secrets.token_hex", lambda _: "same")
        first, second = NetworkLock(), NetworkLock()
        first.take(sockets := [TcpSocket(local=Endpoint(ip="127.0.0.1", port=1))])
        with pytest.raises(StepError, match="nftables refused the job's TCP lock: Operation not permitted"):
            second.take(sockets)
        first.release()
        second.take(sockets)

    in_own_network(check)
