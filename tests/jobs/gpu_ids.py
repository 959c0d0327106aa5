"""For gpu_puppet.py: the ways in which NCCL and PyTorch find a GPU by its ids."""

import ctypes

from gpu_memory import Device


class Ids:
    def __init__(self, device: Device):
        self._device, self._nvml = device, ctypes.CDLL("libnvidia-ml.so.1")
        assert self._nvml.nvmlInit_v2() == 0

    def _ask(self, name, *arguments):
        assert (status := self._nvml[f"nvmlDevice{name}"](*arguments)) == 0, (name, status)

    def handle(self, by, key):
        self._ask(f"GetHandleBy{by}", key, ctypes.byref(handle := ctypes.c_void_p()))
        return handle.value

    def bus(self, ordinal):
        self._device.call("cuDeviceGetPCIBusId", text := ctypes.create_string_buffer(17), 17, ordinal)
        return text.value

    def of(self, ordinal):
        """Its UUID, bus id and index. All of CUDA's and NVML's look-ups must agree on them."""
        bus, index = self.bus(ordinal), ctypes.c_uint()
        uuid, pci = ctypes.create_string_buffer(96), ctypes.create_string_buffer(68)
        handle = ctypes.c_void_p(self.handle("PciBusId_v2", bus.lower()))
        self._ask("GetUUID", handle, uuid, len(uuid))
        self._ask("GetIndex", handle, ctypes.byref(index))
        self._ask("GetPciInfo_v3", handle, pci)
        assert self._device.make("cuDeviceGetByPCIBusId", bus).value == ordinal
        assert self.handle("UUID", uuid) == self.handle("Index_v2", index) == handle.value
        assert (
            pci.value == bus and pci.raw[36:].startswith(b"0000" + bus) and pci.raw[20] == int(bus[5:7], 16)
        )
        return uuid.value.decode(), bus.decode(), index.value

    def in_sysfs(self, ordinal):
        """The last part of the path that it resolves to, or at which that fails."""
        bus, path = self.bus(ordinal).lower(), ctypes.create_string_buffer(4096)
        ctypes.CDLL(None).realpath(b"/sys/class/pci_bus/%s/../../%s" % (bus[:7], bus), path)
        return path.value.decode().rpartition("/")[2]
