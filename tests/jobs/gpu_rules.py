"""Rules of the driver that one card can show without harm. Nothing here touches unmapped GPU memory.

python3 gpu_rules.py RULE
"""

import ctypes
import fcntl
import mmap
import os
import signal
import stat
import struct
import threading
import time
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import cuda_calls as cu
from cuda_calls import INVALID_VALUE, NOT_SUPPORTED, PAGE, attempt, call, expect, make, status

MEMORY_TYPE, SYNC_MEMOPS, ORDINAL, LEGACY_IPC, RANGE_START, RANGE_SIZE = 2, 6, 9, 10, 11, 12
HANDLE_TYPES, GPUDIRECT, MAPPING_SIZE, MAPPING_START = 14, 15, 18, 19


def rule_a_device_offers_what_ranksnap_needs():
    expect("a call before cuInit", attempt("cuDeviceGetCount"), 3)
    call("cuInit", 0)
    for number in (102, 103, 110):
        expect(f"attribute {number}", make("cuDeviceGetAttribute", number, 0), 1)
    expect("granularity", make("cuMemGetAllocationGranularity", cu.properties(), 0), PAGE)
    expect("an ordinal beyond the last", attempt("cuDeviceGet", 64), cu.INVALID_DEVICE)


def rule_only_cumem_needs_no_context():
    call("cuInit", 0)
    expect("cuMemAlloc", attempt("cuMemAlloc_v2", PAGE), cu.INVALID_CONTEXT)
    address = cu.mapped(cu.take_in(cu.export(cu.create())))
    expect("a context has appeared", _is_active(), False)
    cu.use()
    cu.write(address, b"late")
    expect("contents", cu.read(address, 4), b"late")


def _is_active():
    call("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active := c_int()))
    return bool(active.value)


def rule_cumem_outlives_a_context_and_an_allocation_does_not():
    primary = cu.use()
    context = make("cuCtxCreate_v2", 0, 0)
    expect("the new context is current", make("cuCtxGetCurrent"), context)
    plain, own = make("cuMemAlloc_v2", PAGE), cu.mapped(cu.create())
    cu.write(own, b"kept")
    call("cuCtxDestroy_v2", context)
    expect("the one before is current", make("cuCtxGetCurrent"), primary)
    expect("cuMemAlloc's", attempt("cuPointerGetAttribute", MEMORY_TYPE, plain), INVALID_VALUE)
    expect("cuMem's", cu.read(own, 4), b"kept")


def rule_a_reset_ends_the_primary_context_but_not_cumem():
    cu.use()
    own = cu.mapped(cu.create())
    cu.write(own, b"kept")
    call("cuDevicePrimaryCtxReset_v2", 0)
    expect("active", _is_active(), False)
    expect("a call in it", attempt("cuMemAlloc_v2", PAGE), 709)
    cu.use()
    expect("access", cu.access(own), 3)
    if cu.access(own):
        expect("cuMem's", cu.read(own, 4), b"kept")


def rule_handle_values_are_reused():
    cu.use()
    seen = []
    for _ in range(20):
        seen.append(cu.create())
        call("cuMemRelease", seen[-1])
    expect("a value came twice", len(set(seen)) < len(seen))


def rule_a_mapping_keeps_memory_and_gives_its_handle_back():
    cu.use()
    address = cu.mapped(handle := cu.create())
    call("cuMemRelease", handle)
    cu.write(address, b"alive")
    expect("the handle", make("cuMemRetainAllocationHandle", address + 100), handle)
    expect("through a second mapping", cu.read(cu.mapped(handle), 5), b"alive")


def rule_a_mapping_is_of_a_whole_handle_in_a_reservation():
    cu.use()
    handle, start = cu.create(2 * PAGE), cu.reserve(4 * PAGE)
    expect("an odd size", attempt("cuMemCreate", 4096, cu.properties(), 0), INVALID_VALUE)
    expect("a part", status("cuMemMap", cu.reserve(), PAGE, 0, handle, 0), NOT_SUPPORTED)
    expect("an offset", status("cuMemMap", cu.reserve(), PAGE, PAGE, handle, 0), NOT_SUPPORTED)
    call("cuMemMap", start, 2 * PAGE, 0, handle, 0)
    expect("access at first", cu.access(start), 0)
    expect("over a mapping", status("cuMemMap", start, 2 * PAGE, 0, handle, 0), INVALID_VALUE)
    call("cuMemMap", start + 2 * PAGE, 2 * PAGE, 0, cu.create(2 * PAGE), 0)
    cu.grant(start, size=4 * PAGE)
    expect("access to the second", cu.access(start + 2 * PAGE), 3)
    expect("the range", _range(start + 3 * PAGE), (start + 2 * PAGE, 2 * PAGE))
    found = [
        cu.attribute(a, start + 3 * PAGE) for a in (RANGE_START, RANGE_SIZE, MAPPING_START, MAPPING_SIZE)
    ]
    expect("its attributes", found, [start, 4 * PAGE, start + 2 * PAGE, 2 * PAGE])
    expect("unmapping a part", status("cuMemUnmap", start, PAGE), INVALID_VALUE)
    expect("freeing addresses in use", status("cuMemAddressFree", start, 4 * PAGE), INVALID_VALUE)
    call("cuMemUnmap", start, 4 * PAGE)
    expect("unmapped", attempt("cuMemRetainAllocationHandle", start), INVALID_VALUE)
    call("cuMemMap", start, 2 * PAGE, 0, handle, 0)
    expect("access after mapping again", cu.access(start), 0)


def _range(address):
    call("cuMemGetAddressRange_v2", byref(start := c_uint64()), byref(size := c_uint64()), address)
    return start.value, size.value


def rule_the_two_kinds_of_memory_can_be_told_apart():
    cu.use()
    plain, own = make("cuMemAlloc_v2", 3 * PAGE), cu.mapped(cu.create())
    for name, address, wanted in (("cuMemAlloc", plain, [2, 0, 1, 0]), ("cuMem", own, [2, 0, 0, 1])):
        found = [cu.attribute(a, address) for a in (MEMORY_TYPE, ORDINAL, LEGACY_IPC, HANDLE_TYPES)]
        expect(f"attributes of {name}", found, wanted)
    expect("range", _range(plain + PAGE), (plain, 3 * PAGE))
    expect("a small one's size", _range(make("cuMemAlloc_v2", 1000))[1], 1000)
    expect("a handle of cuMemAlloc's", attempt("cuMemRetainAllocationHandle", plain), INVALID_VALUE)
    expect("IPC of cuMem", status("cuIpcGetMemHandle", byref(cu.IpcHandle()), own), INVALID_VALUE)
    expect("SYNC_MEMOPS on cuMemAlloc", status("cuPointerSetAttribute", byref(c_int(1)), 6, plain), 0)
    expect("and reads", cu.attribute(SYNC_MEMOPS, plain), 1)
    expect("on cuMem", status("cuPointerSetAttribute", byref(c_int(1)), 6, own), NOT_SUPPORTED)
    expect("freeing the middle", status("cuMemFree_v2", plain + 512), INVALID_VALUE)
    expect("freeing nothing", status("cuMemFree_v2", 0), 0)
    expect("allocating nothing", attempt("cuMemAlloc_v2", 0), INVALID_VALUE)
    expect("too much", attempt("cuMemAlloc_v2", 1 << 40), cu.OUT_OF_MEMORY)


def rule_an_import_cannot_be_exported_and_is_not_gpudirect():
    cu.use()
    handle = cu.create(gpudirect=True)
    expect("GPUDirect at first", cu.attribute(GPUDIRECT, cu.mapped(handle)), 1)
    closed = cu.create(handle_types=0)
    expect("made for no export", attempt("cuMemExportToShareableHandle", closed, 1, 0), INVALID_VALUE)
    expect("the importer", cu.in_another_process(_importer, descriptors=[cu.export(handle)]).wait(), 0)


def _importer(descriptor):
    cu.use()
    handle = cu.take_in(descriptor)
    expect("export", attempt("cuMemExportToShareableHandle", handle, 1, 0), INVALID_VALUE)
    expect("GPUDirect", cu.attribute(GPUDIRECT, cu.mapped(handle)), 0)
    call("cuMemGetAllocationPropertiesFromHandle", found := ctypes.create_string_buffer(32), handle)
    expect("its location", struct.unpack_from("ii", found, 8), cu.on(0))
    expect("a second import has the same handle", cu.take_in(descriptor) == handle, False)


def rule_a_dma_buf_is_a_new_file_for_whole_pages_that_are_mapped():
    cu.use()
    address, export = cu.mapped(cu.create(gpudirect=True)), "cuMemGetHandleForAddressRange"
    first, second = (os.fstat(make(export, address + 4096, 8192, 1, 0)) for _ in range(2))
    expect("two are one file", first.st_ino == second.st_ino, False)
    expect("part of a page is taken", attempt(export, address + 512, 4096, 1, 0) == 0, False)
    call("cuMemUnmap", address, PAGE)
    expect("an empty range is taken", attempt(export, address, PAGE, 1, 0) == 0, False)
    expect("which has a buffer id", attempt("cuPointerGetAttribute", 7, address) == 0, False)


def rule_each_export_is_an_open_file_of_its_own():
    cu.use()
    first, second = cu.export(handle := cu.create()), cu.export(handle)
    fcntl.fcntl(first, fcntl.F_SETSIG, signal.SIGUSR1)
    expect("the other's mark", fcntl.fcntl(second, fcntl.F_GETSIG), 0)
    expect("it is of a device", os.geteuid() != 0 or stat.S_ISCHR(os.fstat(first).st_mode))
    expect("a program would inherit it", os.get_inheritable(first), False)


def rule_a_descriptor_keeps_memory_alive_and_shared():
    cu.use()
    address = cu.mapped(handle := cu.create())
    cu.write(address, b"there")
    descriptor = cu.export(handle)
    call("cuMemUnmap", address, PAGE)
    call("cuMemRelease", handle)
    expect("the other", cu.in_another_process(_answerer, descriptors=[descriptor]).wait(), 0)
    expect("its answer", cu.read(cu.mapped(cu.take_in(descriptor), at=address), 4), b"back")


def _answerer(descriptor):
    cu.use()
    address = cu.mapped(cu.take_in(descriptor))
    expect("contents", cu.read(address, 5), b"there")
    cu.write(address, b"back")


def rule_memory_is_in_use_until_its_last_descriptor_is_closed():
    def available():
        call("cuMemGetInfo_v2", byref(free := c_uint64()), byref(c_uint64()))
        return free.value

    def measure():
        """Others may be using the GPU, so that one reading can mislead."""
        before = available()
        descriptor = cu.export(handle := cu.create(size))
        call("cuMemRelease", handle)
        held = available()
        os.close(descriptor)
        return cu.soon(lambda: available() - held == size, 0.5) and before - held == size

    cu.use()
    size = 510 << 20
    expect("it was held, and then freed", cu.soon(measure, 30))


def rule_legacy_ipc_shares_an_allocation_with_other_processes_only():
    cu.use()
    address = make("cuMemAlloc_v2", PAGE)
    cu.write(address, b"there")
    handle = cu.IpcHandle.from_buffer_copy(bytes.fromhex(text := cu.ipc_handle(address)))
    expect("opening one's own", attempt("cuIpcOpenMemHandle_v2", handle, 1), cu.INVALID_CONTEXT)
    expect("the other", cu.in_another_process(_opener, text).wait(), 0)
    expect("its answer", cu.read(address, 4), b"back")


def _opener(text):
    cu.use()
    address = cu.ipc_open(text)
    expect("contents", cu.read(address, 5), b"there")
    expect("a second time", cu.ipc_open(text), address)
    cu.write(address, b"back")
    expect("closing twice", [status("cuIpcCloseMemHandle", address) for _ in "ab"], [0, 0])


def _permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[1][:2]
    return None


def rule_the_cpu_reaches_host_cumem_while_it_is_mapped():
    cu.use()
    address = cu.mapped(handle := cu.create(location=cu.ON_HOST), cu.ON_HOST)
    expect("the GPU's access before it is granted", cu.access(address), 0)
    cu.grant(address)
    ctypes.memmove(address, b"there", 5)
    expect("its type", cu.attribute(MEMORY_TYPE, address), 1)
    cu.launch(b"copy_bytes", device := make("cuMemAlloc_v2", 8), address, 5)
    expect("a kernel reads", cu.read(device, 5), b"there")
    again = cu.mapped(cu.take_in(cu.export(handle)), cu.ON_HOST)
    expect("an import", ctypes.string_at(again, 5), b"there")
    call("cuMemUnmap", address, PAGE)
    expect("unmapped", _permissions(address), "--")


def rule_work_on_the_gpu_does_not_make_the_host_wait():
    cu.use()
    first, second, pinned = cu.mapped(cu.create()), cu.mapped(cu.create()), mmap.mmap(-1, PAGE)
    host = ctypes.addressof(ctypes.c_char.from_buffer(pinned))
    call("cuMemHostRegister_v2", host, PAGE, 0)
    expect("pinning twice", status("cuMemHostRegister_v2", host, PAGE, 0), 712)
    event, go = make("cuEventCreate", 2), threading.Event()
    # The real driver loads its own kernels at their first use, and waits for the GPU to do so.
    call("cuMemsetD8_v2", first, 0, PAGE)
    call("cuMemcpy", second, first, PAGE)
    hold = cu.HOST_FUNCTION(lambda _: go.wait(10) and None)
    call("cuLaunchHostFunc", 0, hold, 0)
    call("cuMemsetD8_v2", first, 7, PAGE)
    call("cuMemcpy", second, first, PAGE)
    call("cuMemcpyAsync", host, second, PAGE, 0)
    call("cuEventRecord", event, 0)
    expect("before", (status("cuEventQuery", event), pinned[0]), (cu.NOT_READY, 0))
    go.set()
    call("cuEventSynchronize", event)
    expect("after", pinned[-1], 7)


def rule_a_stream_stores_to_host_memory_in_its_turn_and_only_with_a_barrier():
    cu.use()
    pinned, go = mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE), threading.Event()
    host, stream = ctypes.addressof(ctypes.c_char.from_buffer(pinned)), make("cuStreamCreate", 1)
    call("cuMemHostRegister_v2", host, PAGE, 3)
    word, pinned[0] = make("cuMemHostGetDevicePointer_v2", host, 0), 7
    expect("without a barrier", status("cuStreamWriteValue32_v2", stream, word, 0, 1) != 0, True)
    hold = cu.HOST_FUNCTION(lambda _: go.wait(10) and None)
    call("cuLaunchHostFunc", stream, hold, 0)
    call("cuStreamWriteValue32_v2", stream, word, 0, 0)
    expect("before", pinned[0], 7)
    go.set()
    call("cuStreamSynchronize", stream)
    expect("after", pinned[0], 0)


def rule_the_state_and_the_drivers_thread_exist_from_cuinit_on():
    expect("before", cu.driver_says("--get-state"), None)
    call("cuInit", 0)
    expect("after", cu.driver_says("--get-state"), "running")
    names = Path("/proc/self/task").glob("*/comm")
    expect("a thread", any(name.read_text().startswith("cuda") for name in names))
    for state in ("checkpointed", "running"):
        cu.driver_says("--toggle")
        expect("with no context", cu.driver_says("--get-state"), state)
    cu.use()


def rule_a_checkpoint_saves_unshared_memory_and_keeps_reservations():
    cu.use()
    plain, own, empty = make("cuMemAlloc_v2", 100), cu.mapped(handle := cu.create()), cu.reserve()
    cu.write(plain, b"plain")
    cu.write(own, b"own")
    cu.driver_says("--toggle")
    expect("state", cu.driver_says("--get-state"), "checkpointed")
    held = [Path("/proc/self/maps").read_text(), *map(os.path.realpath, Path("/proc/self/fd").iterdir())]
    expect("it holds the GPU", [t[:200] for t in held if "/dev/nvidia" in t or "/driver/memory/" in t], [])
    expect("a reservation", _permissions(empty), "--")
    cu.driver_says("--toggle")
    expect("contents", (cu.read(plain, 5), cu.read(own, 3)), (b"plain", b"own"))
    expect("the old handle", cu.read(cu.mapped(handle, at=empty), 3), b"own")
    expect("an export", cu.read(cu.mapped(cu.take_in(cu.export(handle))), 3), b"own")
    expect("a new context", attempt("cuCtxCreate_v2", 0, 0), 0)


def rule_a_locked_processs_calls_wait():
    context = cu.use()
    address = make("cuMemAlloc_v2", 8)
    ready, go = threading.Barrier(4), threading.Event()

    def later(*arguments):
        call("cuCtxSetCurrent", context)
        ready.wait()
        go.wait()
        make(*arguments) if arguments else cu.write(address, b"late")

    calls = [(), ("cuMemAlloc_v2", PAGE), ("cuMemCreate", PAGE, cu.properties(), 0)]
    threads = [threading.Thread(target=later, args=arguments) for arguments in calls]
    for thread in threads:
        thread.start()
    ready.wait()
    cu.driver_says("--action", "lock")
    go.set()
    time.sleep(0.2)  # No condition shows that a call goes on waiting.
    expect("waiting", [thread.is_alive() for thread in threads], [True] * 3)
    cu.driver_says("--action", "unlock")
    for thread in threads:
        thread.join()
    expect("contents", cu.read(address, 4), b"late")


cu.run(globals())
