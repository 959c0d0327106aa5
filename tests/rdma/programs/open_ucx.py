"""Opens UCX and then sits idle, as an inference server with one GPU does, until $FINISH exists."""

import ctypes
import os
import time

ucp = ctypes.CDLL("libucp.so.0")
context = ctypes.c_void_p()


def new_worker():
    worker = ctypes.c_void_p()
    assert ucp.ucp_worker_create(context, (ctypes.c_uint64 * 32)(), ctypes.byref(worker)) == 0
    return worker


field_features, feature_tag = 1, 1
assert (
    ucp.ucp_init_version(
        1, 10, (ctypes.c_uint64 * 32)(field_features, feature_tag), None, ctypes.byref(context)
    )
    == 0
)
workers = [new_worker()]
print("UCX is open; UCX_TLS is", os.environ.get("UCX_TLS"), flush=True)
while not os.path.exists(os.environ["FINISH"]):
    ucp.ucp_worker_progress(workers[0])
    time.sleep(0.2)
workers.append(new_worker())
for worker in workers:
    ucp.ucp_worker_destroy(worker)
ucp.ucp_cleanup(context)
