"""The reference and fallback for NVIDIA's `cuda-checkpoint`: a binding to the driver's own calls.

The official binary is what ships, and this is used only on a node that lacks it. It takes the same
arguments, lock timeouts and GPU remapping included. It is a program of its own, on the standard library
alone, so that the keeper never loads the driver and survives whatever a call does.
"""

import argparse
import ctypes
import sys
import uuid

_STATES = ("running", "locked", "checkpointed", "failed")


class _LockArguments(ctypes.Structure):
    _fields_ = (("timeout_ms", ctypes.c_uint), ("reserved", ctypes.c_char * 60))


class _RestoreArguments(ctypes.Structure):
    _fields_ = (("pairs", ctypes.c_char_p), ("count", ctypes.c_uint), ("reserved", ctypes.c_char * 52))


def _call(cuda: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := cuda[name](*arguments):
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        sys.exit(f'{name}: "{(text.value or b"error %d" % status).decode()}"')


def _state(cuda: ctypes.CDLL, pid: int) -> str:
    _call(cuda, "cuCheckpointProcessGetState", pid, ctypes.byref(state := ctypes.c_int()))
    return _STATES[state.value]


def _restore_arguments(device_map: str) -> _RestoreArguments:
    pairs = [pair.split("=") for pair in device_map.split(",") if pair]
    packed = b"".join(uuid.UUID(gpu.removeprefix("GPU-")).bytes for pair in pairs for gpu in pair)
    return _RestoreArguments(packed or None, len(pairs))


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--get-state", action="store_true")
    what.add_argument("--toggle", action="store_true")
    what.add_argument("--action", choices=("lock", "checkpoint", "restore", "unlock"))
    parser.add_argument("--pid", type=int, required=True)
    parser.add_argument("--timeout", type=int, default=0, help="of a lock, in milliseconds")
    parser.add_argument("--device-map", default="", help="OLD_UUID=NEW_UUID,... for a restore")
    asked = parser.parse_args()

    cuda = ctypes.CDLL("libcuda.so.1")
    _call(cuda, "cuInit", 0)
    if asked.get_state:
        print(_state(cuda, asked.pid))
        return
    actions = [asked.action]
    if asked.toggle:
        actions = ["lock", "checkpoint"] if _state(cuda, asked.pid) == "running" else ["restore", "unlock"]
    for action in actions:
        arguments: ctypes.Structure | ctypes.Array[ctypes.c_uint64] = (ctypes.c_uint64 * 8)()
        if action == "lock":
            arguments = _LockArguments(asked.timeout)
        elif action == "restore":
            arguments = _restore_arguments(asked.device_map)
        _call(cuda, f"cuCheckpointProcess{action.title()}", asked.pid, ctypes.byref(arguments))


if __name__ == "__main__":
    _main()
