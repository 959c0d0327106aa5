"""The ranks of the built-in job, with no ranksnap around them."""

import ctypes
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

from ranksnap.model.host import Endpoint
from ranksnap.model.trial import NEW_TCP, TCP, RankAnswer, RankOrder, RankPlan
from ranksnap.node.linux import wire
from ranksnap.node.probe.verbs_abi import ibv_context_ops
from ranksnap.node.trial import rdma
from ranksnap.node.trial.echo import MESSAGE
from ranksnap.node.trial.memory import HostBuffer, Memory
from ranksnap.node.trial.pattern import BLOCK, Damaged, Pattern
from tests.cluster import wait_until


class Rank:
    def __init__(self, folder, secret):
        command = [sys.executable, "-m", "ranksnap.node.trial", ".", "1", "tied"]
        self.process = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE)
        self._socket = folder / "0"
        self.peer = self.tell("prepare", plan=RankPlan(part=0, address="127.0.0.1", secret=secret)).peer

    def tell(self, verb, **more):
        with wait_until(self._connect) as connection:
            wire.send(connection, RankOrder(verb=verb, **more).model_dump_json().encode())
            return RankAnswer.model_validate_json(wire.receive(connection).data)

    def failures(self, peer):
        self.tell("connect", peer=peer)
        return {o.check: o.detail for o in self.tell("check").outcomes if o.result != "passed"}

    def _connect(self):
        with suppress(FileNotFoundError, ConnectionError):
            return wire.connect(self._socket)


@pytest.fixture
def new_rank(tmp_path_factory):
    """Each must end once its standard input does."""
    with ExitStack() as stack:

        def make(secret="ours"):
            stack.enter_context((rank := Rank(tmp_path_factory.mktemp("rank"), secret)).process)
            return rank

        yield make


def relay(listener, target, wrong):
    """Passes connections on, and changes one byte of what each is sent back."""

    def pump(source, sink, wrong):
        with suppress(OSError), sink:
            while data := bytearray(source.recv(4096)):
                if 0 <= wrong < len(data):
                    data[wrong] ^= 1
                wrong -= len(data)
                sink.sendall(data)

    with suppress(OSError):
        while True:
            near, far = listener.accept()[0], socket.create_connection((target.ip, target.port))
            for ends in ((near, far, -1), (far, near, wrong)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


def test_a_byte_that_changes_on_the_wire_is_named(new_rank):
    rank = new_rank()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        wrong = MESSAGE * 3 // 2
        threading.Thread(target=relay, args=(listener, rank.peer.listener, wrong), daemon=True).start()
        detour = Endpoint(ip="127.0.0.1", port=listener.getsockname()[1])
        failures = rank.failures(rank.peer.replace(listener=detour))
        listener.shutdown(socket.SHUT_RDWR)
    assert list(failures) == [TCP] and " of message 1 is 0x" in failures[TCP]


def test_a_connection_that_leads_to_the_wrong_rank_or_lacks_the_secret_fails(new_rank):
    rank, stranger = new_rank(), new_rank("another")
    assert "is not its peer" in stranger.failures(rank.peer)[NEW_TCP]
    assert "another rank than its peer answers" in rank.failures(rank.peer.replace(part=1))[NEW_TCP]


@pytest.mark.parametrize("at", [0, BLOCK + 5, 4 * BLOCK, 8 * BLOCK - 1])
def test_no_step_writes_over_damage_and_no_part_of_the_memory_goes_unchecked(at):
    memory = Memory(buffer := HostBuffer(8 * BLOCK), Pattern("seed"))
    buffer.write(at, bytes([buffer.read(at, 1)[0] ^ 1]))
    with pytest.raises(Damaged, match=f"^byte {at:,} of its 8 MiB"):
        for _ in range(8):
            memory.step()
        memory.inspect()


def test_a_block_that_has_its_earlier_contents_or_anothers_does_not_pass():
    for source in (0, 3 * BLOCK):
        memory = Memory(buffer := HostBuffer(8 * BLOCK), Pattern("seed"))
        earlier = buffer.read(source, BLOCK)
        memory.step()
        memory.inspect()
        buffer.write(0, earlier)
        with pytest.raises(Damaged, match="more near it are wrong"):
            memory.inspect()


def test_what_it_adds_to_the_probes_binding_agrees_with_the_installed_header(tools):
    opcodes = {
        "RDMA_WRITE": rdma._WRITE,
        "RDMA_WRITE_WITH_IMM": rdma._WRITE_WITH_IMMEDIATE,
        "SEND_WITH_IMM": rdma._SEND_WITH_IMMEDIATE,
    }
    claims = [f"IBV_WR_{name} == {value}" for name, value in opcodes.items()]
    claims.append(f"offsetof(struct ibv_context_ops, post_recv) == {ibv_context_ops.post_send.offset + 8}")
    for name, kind in (("ibv_recv_wr", rdma._Receive), ("ibv_wc", rdma._Completion)):
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(kind)}")
        named = (field for field, _ in kind._fields_ if field[0] != "_")
        claims += (f"offsetof(struct {name}, {field}) == {getattr(kind, field).offset}" for field in named)
    source = "#include <infiniband/verbs.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
