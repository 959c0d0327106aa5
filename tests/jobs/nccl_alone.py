"""One rank of the real NCCL, for gpu_puppet.py."""

import ctypes
import importlib.util
import os
import sysconfig

from gpu_memory import Device

SIZE = ctypes.c_size_t(8)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * 128),)


class Alone:
    def __init__(self, device: Device, unseen: bool = False):
        """With `unseen`, not even NCCL's calls of itself reach ranksnap's library, as with a static one."""
        package = importlib.util.find_spec("nvidia.nccl")
        folder = package.submodule_search_locations[0] if package else sysconfig.get_path("data")
        self._nccl = ctypes.CDLL(f"{folder}/lib/libnccl.so.2", os.RTLD_DEEPBIND if unseen else 0)
        self._device, self.stream = device, device.make("cuStreamCreate", 1)
        self._from, self._to = (device.make("cuMemAlloc_v2", SIZE) for _ in range(2))
        self.join()

    def _call(self, name, *arguments):
        assert self._nccl[f"pnccl{name}"](*arguments) == 0, name

    def join(self):
        """Goes on with a new communicator."""
        self._comm, unique = ctypes.c_void_p(), UniqueId()
        self._call("GetUniqueId", ctypes.byref(unique))
        self._call("CommInitRank", ctypes.byref(self._comm), 1, unique, 0)

    def send_to_itself(self):
        """Unlike a collective of one rank, that takes a kernel."""
        self._call("GroupStart")
        self._call("Send", self._from, SIZE, 0, 0, self._comm, self.stream)
        self._call("Recv", self._to, SIZE, 0, 0, self._comm, self.stream)
        self._call("GroupEnd")

    def graph(self):
        self._device.call("cuStreamBeginCapture_v2", self.stream, 0)
        self.send_to_itself()
        self._device.call("cuStreamEndCapture", self.stream, ctypes.byref(graph := ctypes.c_uint64()))
        executable = self._device.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64())
        return lambda: self._device.call("cuGraphLaunch", executable, self.stream)

    def check(self, launch):
        sent, received = os.urandom(SIZE.value), ctypes.create_string_buffer(SIZE.value)
        self._device.call("cuMemcpyAsync", self._from, sent, SIZE, self.stream)
        launch()
        self._device.call("cuMemcpyAsync", received, self._to, SIZE, self.stream)
        self._device.call("cuStreamSynchronize", self.stream)
        assert received.raw == sent
