"""Messages over RDMA. One goes out as a write with its number as immediate data, and returns as a send.

In GPU memory it returns as a write too, as NCCL's do, since a receive that is posted there cannot be carried.
"""

import ctypes
import itertools
import os
import time
from ctypes import CFUNCTYPE, POINTER, Structure, addressof, byref, c_int, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any

from ranksnap.model.rdma import RdmaDevice
from ranksnap.model.record import Record
from ranksnap.node.probe import verbs_abi as abi
from ranksnap.node.probe.queue_pair import QueuePair
from ranksnap.node.probe.verbs_abi import ibv
from ranksnap.node.trial.echo import MESSAGE, Echoed
from ranksnap.node.trial.exercise import Lacking, Pace, pace
from ranksnap.node.trial.gpu import GpuBuffer
from ranksnap.node.trial.memory import Buffer
from ranksnap.node.trial.pattern import BLOCK, Damaged, Pattern

BUFFER = 2 * BLOCK
_OUTBOX, _INBOX = 0, BLOCK
_WRITE, _WRITE_WITH_IMMEDIATE, _SEND_WITH_IMMEDIATE = 0, 1, 3
_SENT, _RECEIVED = 1, 2
_NUMBERS = 1 << 32
_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.05
_POST_RECV = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class _Receive(Structure):
    _fields_ = (("wr_id", c_uint64), ("next", c_void_p), ("sg_list", c_void_p), ("num_sge", c_int))


class _Completion(Structure):
    _fields_ = (
        *(("wr_id", c_uint64), ("status", c_int), ("opcode", c_int), ("vendor_err", c_uint32)),
        *(("byte_len", c_uint32), ("imm_data", c_uint32), ("_rest", c_uint32 * 5)),
    )


class Inbox(Record):
    """What the other end needs to know of one."""

    endpoint: str
    address: int
    key: int


class End(QueuePair):
    """Each end has one receive posted, and sends only when it knows that the other's is."""

    def __init__(self, device: RdmaDevice, buffer: Buffer, *, dma_buf: bool) -> None:
        super().__init__(device.name, device.port, device.gid_index)
        self.buffer = buffer
        self.takes_sends = not isinstance(buffer, GpuBuffer)
        self._own = self._register(dma_buf).contents
        self._operations = operations = self._context.contents.ops
        after_post_send = abi.ibv_context_ops.post_send.offset + ctypes.sizeof(c_void_p)
        self._post_recv = _POST_RECV.from_address(addressof(operations) + after_post_send)
        self._sending = False
        self._arrived: _Completion | None = None
        self.inbox = Inbox(endpoint=self.endpoint.hex(), address=buffer.address + _INBOX, key=self._own.rkey)

    def join(self, peer: Inbox) -> None:
        self._peer = peer
        self.connect(bytes.fromhex(peer.endpoint))
        self._expect()

    def post(self, opcode: int, offset: int, size: int, number: int = 0, count: int = 1) -> None:
        """The same request `count` times, of which the last is signalled."""
        self.await_sent()
        part = abi.ibv_sge(addr=self.buffer.address + offset, length=size, lkey=self._own.lkey)
        request = abi.ibv_send_wr(wr_id=_SENT, sg_list=addressof(part), num_sge=1, opcode=opcode)
        request.imm_data, request.remote_addr = number % _NUMBERS, self._peer.address
        request.rkey = self._peer.key
        for left in reversed(range(count)):
            request.send_flags = 0 if left else ibv("SEND_SIGNALED")
            self._check("post_send", self._operations.post_send(self._qp, byref(request), byref(c_void_p())))
        self._sending = True

    def await_sent(self, *, spin: bool = False) -> None:
        while self._sending:
            self._poll(spin)

    def await_message(self, number: int) -> None:
        while not self._arrived:
            self._poll(spin=False)
        arrived, self._arrived = self._arrived, None
        if (arrived.imm_data, arrived.byte_len) != (number % _NUMBERS, MESSAGE):
            raise Damaged(
                f"message {arrived.imm_data:,} came with {arrived.byte_len:,} bytes, "
                f"where message {number:,} was due with {MESSAGE:,}"
            )
        self._expect()

    def _register(self, dma_buf: bool) -> Any:
        buffer, domain = self.buffer, self._region.pd
        access = ibv("ACCESS_LOCAL_WRITE ACCESS_REMOTE_WRITE")
        if not isinstance(buffer, GpuBuffer):
            return self._make("reg_mr", domain, buffer.address, buffer.size, access)
        try:
            if not dma_buf:
                return self._make("reg_mr", domain, buffer.address, buffer.size, access)
            function = self._verbs.ibv_reg_dmabuf_mr
            function.restype = POINTER(abi.ibv_mr)
            function.argtypes = (c_void_p, c_uint64, ctypes.c_size_t, c_uint64, c_int, c_int)
            descriptor = buffer.gpu.dma_buf(buffer.address, buffer.size)
            try:
                return self._make("reg_dmabuf_mr", domain, 0, buffer.size, buffer.address, descriptor, access)
            finally:
                os.close(descriptor)
        except (OSError, AttributeError) as error:  # the latter with a libibverbs from before dma-buf
            raise Lacking(f"the NIC does not take GPU memory in this way ({error})") from None

    def _expect(self) -> None:
        part = abi.ibv_sge(addr=self.inbox.address, length=MESSAGE, lkey=self._own.lkey)
        request = _Receive(wr_id=_RECEIVED, sg_list=addressof(part), num_sge=int(self.takes_sends))
        self._check("post_recv", self._post_recv(self._qp, byref(request), byref(c_void_p())))

    def _poll(self, spin: bool) -> None:
        completion, nap = _Completion(), _SHORTEST_NAP
        while not (polled := self._operations.poll_cq(self._cq, 1, byref(completion))):
            if not spin:
                time.sleep(nap)
                nap = min(2 * nap, _LONGEST_NAP)
        self._check("poll_cq", min(polled, 0))
        if completion.status:
            status = self._verbs.ibv_wc_status_str(completion.status).decode()
            raise OSError(f"a request on {self._name} failed: {status}")
        if completion.wr_id == _SENT and self._sending:
            self._sending = False
        elif completion.wr_id == _RECEIVED and not self._arrived:
            self._arrived = completion
        else:
            raise Damaged(f"{self._name} gave a completion that no request was waiting for")


class RdmaLink(Echoed):
    def __init__(self, end: End, pattern: Pattern) -> None:
        super().__init__(pattern)
        self._end = end

    def measure(self) -> Pace:
        """Plain writes, of which the peer notices nothing."""
        self.inspect()

        def write(size: int, count: int) -> None:
            self._end.post(_WRITE, _OUTBOX, size, count=count)
            self._end.await_sent(spin=True)

        return pace(partial(write, BLOCK), BLOCK, partial(write, 8, 1))

    def _send(self, number: int, message: bytes) -> None:
        self._end.await_sent()
        self._end.buffer.write(_OUTBOX, message)
        self._end.post(_WRITE_WITH_IMMEDIATE, _OUTBOX, MESSAGE, number)

    def _receive(self, number: int) -> bytes:
        self._end.await_message(number)
        return self._end.buffer.read(_INBOX, MESSAGE)


def echo(end: End, messages: int | None) -> None:
    for number in itertools.islice(itertools.count(), messages):
        end.await_message(number)
        end.post(_SEND_WITH_IMMEDIATE if end.takes_sends else _WRITE_WITH_IMMEDIATE, _INBOX, MESSAGE, number)
    end.await_sent()
