"""The CRIU plugins, side by side. `tests/rdma` and `tests/containers` run each under CRIU."""

import subprocess
import sys

# Prints how many hooks the description holds, after its name, two functions, a version and a count.
_COUNT = """
import ctypes, os, sys
libc = ctypes.CDLL(None)
libc.dlopen.restype = libc.dlsym.restype = ctypes.c_void_p
plugin = ctypes.c_void_p(libc.dlopen(os.fsencode(sys.argv[1]), os.RTLD_LAZY))
description = libc.dlsym(plugin, b"CR_PLUGIN_DESC")
most = ctypes.c_uint.from_address(description + 28).value
print(sum(map(bool, (ctypes.c_void_p * most).from_address(description + 32))))
"""


def test_the_device_plugin_keeps_its_hooks_where_the_keepers_is_preloaded(tools):
    argv = [sys.executable, "-c", _COUNT, tools / "plugins/ranksnap_uverbs.so"]
    for env in ({}, {"LD_PRELOAD": tools / "plugins/ranksnap_keeper.so"}):
        assert subprocess.check_output(argv, env=env, text=True) == "4\n"
