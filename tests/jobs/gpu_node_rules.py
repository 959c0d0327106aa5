"""Rules of the driver that need several GPUs, or would harm a real one. Those named `fatal` end in a fault.

python3 gpu_node_rules.py RULE
"""

import ctypes
import os
import struct
import threading
import time
import uuid
from pathlib import Path

import cuda_calls as cu
from cuda_calls import PAGE, attempt, call, expect, make, status

TEAM = struct.pack("IQQQ", 2, PAGE, cu.DESCRIPTOR, 0)


def fatal_a_copy_from_unmapped_memory():
    cu.use()
    call("cuMemUnmap", address := cu.mapped(cu.create()), PAGE)
    cu.read(address, 1)


def fatal_work_whose_memory_is_unmapped_before_its_turn():
    cu.use()
    address, go = cu.mapped(cu.create()), threading.Event()
    hold = cu.HOST_FUNCTION(lambda _: go.wait() and None)
    call("cuLaunchHostFunc", 0, hold, 0)
    call("cuMemsetD8_v2", address, 1, 1)
    call("cuMemUnmap", address, PAGE)
    go.set()
    call("cuCtxSynchronize")


def fatal_a_write_to_memory_that_may_only_be_read():
    cu.use()
    cu.grant(address := cu.mapped(cu.create()), flags=1)
    cu.write(address, b"x")


def fatal_a_kernel_on_a_peers_allocation_without_peer_access():
    cu.use(0)
    address = make("cuMemAlloc_v2", 8)
    cu.use(1)
    cu.launch(b"copy_bytes", address, address + 1, 1)


def fatal_a_kernel_on_a_peers_cumem_with_only_peer_access():
    peer = cu.use(0)
    address = cu.mapped(cu.create())
    cu.use(1)
    call("cuCtxEnablePeerAccess", peer, 0)
    cu.launch(b"copy_bytes", address, address + 1, 1)


def rule_access_is_for_each_location():
    peer = cu.use(0)
    plain, own = make("cuMemAlloc_v2", 8), cu.mapped(cu.create())
    cu.write(plain, b"peer")
    cu.use(1)
    call("cuCtxEnablePeerAccess", peer, 0)
    expect("twice", status("cuCtxEnablePeerAccess", peer, 0), 704)
    cu.grant(own, cu.on(1))
    expect("access", [cu.access(own, cu.on(device)) for device in (0, 1, 2)], [3, 3, 0])
    cu.launch(b"copy_bytes", own, plain, 4)
    expect("contents", cu.read(own, 4), b"peer")


def rule_a_bind_waits_for_all_and_a_store_reaches_all():
    cu.use()
    team, handles = make("cuMulticastCreate", TEAM), [cu.create(location=cu.on(d)) for d in (0, 1)]
    call("cuMulticastAddDevice", team, 0)
    bind = threading.Thread(target=call, args=("cuMulticastBindMem", team, 0, handles[0], 0, PAGE, 0))
    bind.start()
    time.sleep(0.1)  # No condition shows that a call goes on waiting.
    expect("the bind waits", bind.is_alive())
    other = cu.take_in(cu.export(team))
    call("cuMulticastAddDevice", other, 1)
    bind.join()
    members = [cu.mapped(handle) for handle in handles]
    call("cuMulticastBindAddr", other, 0, members[1], PAGE, 0)
    cu.write(everyone := cu.mapped(team), struct.pack("Q", 21))
    expect("the store", [cu.read(member, 1) for member in members], [b"\x15"] * 2)
    cu.launch(b"add_words", total := make("cuMemAlloc_v2", 8), everyone, 1)
    expect("the sum", cu.read(total, 1), b"\x2a")


def _round_trip():
    saved = cu.driver_says("--toggle") is not None
    cu.driver_says("--toggle") if saved else cu.driver_says("--action", "unlock")
    return saved


def rule_a_checkpoint_fails_while_anything_is_shared():
    cu.use()
    address = make("cuMemAlloc_v2", 8)
    descriptor = cu.export(cu.create())
    for name, begin, end in (
        ("an import", lambda: cu.take_in(descriptor), "cuMemRelease"),
        ("multicast", lambda: make("cuMulticastCreate", TEAM), "cuMemRelease"),
        ("legacy IPC", lambda: cu.ipc_handle(address) and address, "cuMemFree_v2"),
    ):
        thing = begin()
        expect(f"saved with {name}", _round_trip(), False)
        call(end, thing)
        expect(f"saved after {name}", _round_trip())


def rule_only_new_drivers_make_a_team_after_a_restore():
    cu.use()
    descriptor = cu.export(team := make("cuMulticastCreate", TEAM))
    call("cuMemRelease", team)
    _round_trip()
    for version, wanted in (("595.1", cu.INVALID_DEVICE), ("610.1", 0)):
        Path(os.environ["LD_LIBRARY_PATH"], "version").write_text(version)
        expect(f"creating on {version}", attempt("cuMulticastCreate", TEAM), wanted)
        expect(f"joining on {version}", status("cuMulticastAddDevice", cu.take_in(descriptor), 0), wanted)


def _identity(device):
    call("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), device)
    call("cuDeviceGetPCIBusId", bus := ctypes.create_string_buffer(16), 16, device)
    return f"GPU-{uuid.UUID(bytes=found.raw)}", bus.value


def rule_a_device_map_changes_identities_and_keeps_ordinals():
    cu.use(1)
    cu.write(address := make("cuMemAlloc_v2", 8), b"moved")
    first, second = _identity(0), _identity(1)
    others = [_identity(device)[0] for device in range(2, make("cuDeviceGetCount"))]
    cu.driver_says("--toggle")
    pairs = [f"{first[0]}={second[0]}", f"{second[0]}={first[0]}", *(f"{gpu}={gpu}" for gpu in others)]
    cu.driver_says("--action", "restore", "--device-map", ",".join(pairs))
    cu.driver_says("--action", "unlock")
    expect("identities", (_identity(0), _identity(1)), (second, first))
    expect("the context", (make("cuCtxGetDevice"), cu.read(address, 5)), (1, b"moved"))


def rule_a_process_sees_only_its_visible_devices():
    call("cuInit", 0)
    wanted = [_identity(device)[0] for device in (7, 2)]
    visible = f"7,{wanted[1]},nonsense,0"
    expect("the other", cu.in_another_process(_looker, *wanted, CUDA_VISIBLE_DEVICES=visible).wait(), 0)


def _looker(*wanted):
    call("cuInit", 0)
    expect("devices", tuple(_identity(device)[0] for device in range(make("cuDeviceGetCount"))), wanted)


def rule_empty_pages_are_found_without_being_touched():
    cu.use()
    pages = 1024
    pool, flags = make("cuMemAlloc_v2", pages * PAGE), make("cuMemAlloc_v2", pages)
    call("cuMemsetD8_v2", pool, 0, pages * PAGE)
    cu.write(pool + 4 * PAGE - 1, b"x")
    cu.write(pool + 5 * PAGE, b"\0")
    cu.launch(b"find_data", pool, flags, blocks=pages)
    expect("flags", [page for page, flag in enumerate(cu.read(flags, pages)) if flag], [3])
    files = Path(os.environ["LD_LIBRARY_PATH"], "memory").iterdir()
    expect("it costs little", sum(file.stat().st_blocks for file in files) * 512 < 8 * PAGE)


def in_a_small_exclusive_dirty_gpu():
    cu.use()
    descriptor = cu.export(handle := cu.create(3 * PAGE))
    expect("new memory", cu.read(address := cu.mapped(handle, size=3 * PAGE), 1), b"\xa5")
    call("cuMemUnmap", address, 3 * PAGE)
    call("cuMemRelease", handle)
    expect("with a descriptor left", attempt("cuMemAlloc_v2", 1), cu.OUT_OF_MEMORY)
    os.close(descriptor)
    expect("without", attempt("cuMemAlloc_v2", 1), 0)
    expect("the other", cu.in_another_process(_latecomer).wait(), 0)


def _latecomer():
    call("cuInit", 0)
    expect("contexts", [attempt("cuDevicePrimaryCtxRetain", device) for device in (0, 1)], [46, 0])


cu.run(globals())
