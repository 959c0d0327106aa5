"""Prints the node's driver, GPUs and their processes as JSON, from NVML.

With `--order` it prints their UUIDs instead, in CUDA's default order, which only CUDA itself can tell.
A program of its own, so that the keeper holds no descriptor of the driver's that a job could inherit.
"""

import ctypes
import json
import re
import sys
import uuid

_MOST_PROCESSES = 1024
_NOT_AVAILABLE = 2**64 - 1


class _Usage(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("instances", ctypes.c_uint * 2))


def _call(nvml: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := nvml[name](*arguments):
        nvml.nvmlErrorString.restype = ctypes.c_char_p
        sys.exit(f"{name}: {nvml.nvmlErrorString(status).decode()}")


def _text(nvml: ctypes.CDLL, name: str, *arguments: object) -> str:
    text = ctypes.create_string_buffer(96)
    _call(nvml, name, *arguments, text, len(text))
    return text.value.decode()


def _bus(nvml: ctypes.CDLL, device: ctypes.c_void_p) -> int | None:
    info = ctypes.create_string_buffer(68)
    if nvml.nvmlDeviceGetPciInfo_v3(device, info):
        return None
    domain, bus, slot, function = (int(part, 16) for part in re.findall(rb"\w+", info.raw[36:])[:4])
    return domain << 16 | bus << 8 | slot << 3 | function


def _describe(nvml: ctypes.CDLL, index: int) -> dict[str, object]:
    device = ctypes.c_void_p()
    _call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device))
    count, usage = ctypes.c_uint(_MOST_PROCESSES), (_Usage * _MOST_PROCESSES)()
    _call(nvml, "nvmlDeviceGetComputeRunningProcesses_v3", device, ctypes.byref(count), usage)
    memory, mode = (ctypes.c_uint64 * 3)(), ctypes.c_int()
    nvml.nvmlDeviceGetMemoryInfo(device, memory)  # where it fails, as with MIG, the GPU counts as full
    nvml.nvmlDeviceGetComputeMode(device, ctypes.byref(mode))
    minor = ctypes.c_uint()
    return {
        "minor": None if nvml.nvmlDeviceGetMinorNumber(device, ctypes.byref(minor)) else minor.value,
        "free": memory[1],
        "used": memory[2],
        "exclusive": mode.value != 0,
        "uuid": _text(nvml, "nvmlDeviceGetUUID", device),
        "bus": _bus(nvml, device),
        "name": _text(nvml, "nvmlDeviceGetName", device),
        "users": {u.pid: 0 if u.bytes == _NOT_AVAILABLE else u.bytes for u in usage[: count.value]},
    }


def _main() -> None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        sys.exit(str(error))
    _call(nvml, "nvmlInit_v2")
    count = ctypes.c_uint()
    _call(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count))
    gpus = [_describe(nvml, index) for index in range(count.value)]
    print(json.dumps({"driver": _text(nvml, "nvmlSystemGetDriverVersion"), "gpus": gpus}))


def _print_order() -> None:
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        status = status or cuda.cuDeviceGetUuid_v2(raw, ordinal)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    if status:
        sys.exit(f"CUDA cannot list the GPUs: error {status}")


if __name__ == "__main__":
    (_print_order if "--order" in sys.argv else _main)()
