"""How a rank connects to its peer, and serves the rank whose peer it is."""

import hmac
import socket
import threading
from contextlib import suppress
from typing import Literal

from ranksnap.model.host import Endpoint
from ranksnap.model.record import Record
from ranksnap.model.trial import Peer, Place, RankPlan
from ranksnap.node.linux import wire
from ranksnap.node.trial import rdma, tcp
from ranksnap.node.trial.exercise import STEPS_IN_A_CHECK, Lacking
from ranksnap.node.trial.gpu import Gpu, GpuBuffer
from ranksnap.node.trial.memory import HostBuffer
from ranksnap.node.trial.pattern import Pattern

_GREETING_SECONDS = 45
_LONGEST_GREETING = 4096


class _Greeting(Record):
    wish: Literal["tcp", "listener", "rdma"]
    secret: str = ""
    part: int = 0
    """Whom it is meant for."""
    port: int = 0
    """Its place among the rank's RDMA ports."""
    place: Place = "host"
    inbox: rdma.Inbox | None = None
    messages: int | None = None
    """By default they never end."""


class _Welcome(Record):
    listener: Endpoint | None = None
    inbox: rdma.Inbox | None = None
    error: str | None = None
    lacking: bool = False


class Links:
    """It goes by the addresses that it learnt at its start, wherever it and its peer have moved since."""

    def __init__(self, plan: RankPlan, gpu: Gpu | None) -> None:
        self._plan, self._gpu = plan, gpu
        self.faults: dict[str, str] = {}
        """What went wrong in sending others' messages back, by check. The sender only sees silence."""
        self.listener = self._listen(once=False)

    def over_tcp(self, peer: Peer, pattern: Pattern) -> tcp.TcpLink:
        return tcp.TcpLink(self._greet(peer, _Greeting(wish="tcp"))[0], pattern)

    def over_new_tcp(self, peer: Peer, pattern: Pattern) -> tcp.TcpLink:
        """To a listener that the peer opens only now, as NCCL does for a new communicator."""
        connection, welcome = self._greet(peer, _Greeting(wish="listener"))
        connection.close()
        return self.over_tcp(peer.replace(listener=welcome.listener), pattern)

    def over_rdma(
        self, peer: Peer, port: int, place: Place, pattern: Pattern, *, lasting: bool
    ) -> rdma.RdmaLink:
        end, messages = self._end(port, place), None if lasting else STEPS_IN_A_CHECK
        greeting = _Greeting(wish="rdma", port=port, place=place, inbox=end.inbox, messages=messages)
        connection, welcome = self._greet(peer, greeting)
        connection.close()
        assert welcome.inbox
        end.join(welcome.inbox)
        return rdma.RdmaLink(end, pattern)

    def _end(self, port: int, place: Place) -> rdma.End:
        gpu = self._gpu if place != "host" else None
        buffer = GpuBuffer(gpu, rdma.BUFFER) if gpu else HostBuffer(rdma.BUFFER)
        return rdma.End(self._plan.ports[port].device, buffer, dma_buf=place == "dma-buf")

    def _greet(self, peer: Peer, greeting: _Greeting) -> tuple[socket.socket, _Welcome]:
        greeting, to = greeting.replace(secret=self._plan.secret, part=peer.part), peer.listener
        try:
            connection = socket.create_connection((to.ip, to.port), _GREETING_SECONDS)
        except OSError as error:
            raise OSError(f"cannot connect to its peer at {to}: {error.strerror or error}") from None
        try:
            _send(connection, greeting)
            if not (frame := wire.receive(connection, _LONGEST_GREETING)):
                raise OSError(f"what listens at {to} is not its peer")
            if (welcome := _Welcome.model_validate_json(frame.data)).error:
                raise (Lacking if welcome.lacking else OSError)(f"at {to}, {welcome.error}")
        except Exception:
            connection.close()
            raise
        connection.settimeout(None)
        return connection, welcome

    def _listen(self, *, once: bool) -> Endpoint:
        address = self._plan.address
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)
        except OSError as error:
            raise OSError(f"a rank cannot listen at its own address {address}: {error.strerror}") from None
        endpoint = Endpoint(ip=address, port=listener.getsockname()[1])
        threading.Thread(target=self._accept, args=(listener, once), daemon=True).start()
        return endpoint

    def _accept(self, listener: socket.socket, once: bool) -> None:
        with listener:
            while True:
                threading.Thread(target=self._serve, args=listener.accept()[:1], daemon=True).start()
                if once:
                    return

    def _serve(self, connection: socket.socket) -> None:
        """A caller without the secret gets nothing."""
        with connection, suppress(OSError, ValueError):
            connection.settimeout(_GREETING_SECONDS)
            if not (frame := wire.receive(connection, _LONGEST_GREETING)):
                return
            greeting = _Greeting.model_validate_json(frame.data)
            if not hmac.compare_digest(greeting.secret.encode(), self._plan.secret.encode()):
                return
            connection.settimeout(None)
            try:
                self._grant(connection, greeting)
            except Exception as error:
                _send(connection, _Welcome(error=str(error), lacking=isinstance(error, Lacking)))

    def _grant(self, connection: socket.socket, greeting: _Greeting) -> None:
        if greeting.part != self._plan.part:
            raise OSError("another rank than its peer answers")
        if greeting.wish == "listener":
            _send(connection, _Welcome(listener=self._listen(once=True)))
        elif greeting.inbox:
            end = self._end(greeting.port, greeting.place)
            end.join(greeting.inbox)
            _send(connection, _Welcome(inbox=end.inbox))
            connection.close()
            self._echo(end, greeting)
        else:
            _send(connection, _Welcome())
            tcp.echo(connection)

    def _echo(self, end: rdma.End, greeting: _Greeting) -> None:
        port = self._plan.ports[greeting.port]
        try:
            rdma.echo(end, greeting.messages)
        except Exception as error:
            check = port.new_check if greeting.messages else port.check(greeting.place, self._plan.gpu)
            self.faults[check] = str(error)


def _send(connection: socket.socket, message: Record) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.send(connection, message.model_dump_json().encode())
