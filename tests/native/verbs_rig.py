"""Runs the verbs library over the null provider, driven by the keeper's real steps."""

import os
import subprocess
from pathlib import Path

import ranksnap
from ranksnap.model.process import Process
from ranksnap.node.ranks.rdma import Verbs
from tests.cluster import wait_until

HERE = Path(__file__).parent
NATIVE = Path(ranksnap.__file__).parent / "native"
_CC = ["cc", "-g", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"]


def compile_c(*arguments):
    subprocess.run([*_CC, *arguments], check=True)


def with_library_sources(program, output, sanitizers):
    """The sanitizers interpose dlsym themselves, so the library is built without its own."""
    sources = [path for path in (NATIVE / "verbs").glob("*.c") if path.name != "dlsym.c"]
    stand_in = output.with_name("real_symbol.c")
    stand_in.write_text(
        "#include <dlfcn.h>\nvoid *real_symbol(void *l, const char *n) { return dlsym(l, n); }\n"
    )
    flags = [
        f"-fsanitize={sanitizers}",
        "-fno-sanitize-recover=all",
        f"-I{NATIVE}/verbs",
        f"-I{NATIVE}/control",
    ]
    compile_c(*flags, "-o", output, HERE / program, stand_in, *NATIVE.glob("control/*.c"), *sources)
    return output


def build_provider(folder, *flags):
    compile_c(*flags, "-shared", "-fPIC", "-o", folder / "libibverbs.so.1", HERE / "verbs_null_provider.c")


def build_memory_rank(folder, tools):
    """`verbs_memory_rank.c`, with the provider and the CUDA driver that it needs beside it."""
    cuda, program = folder / "libcuda.so.1", folder / "rank"
    build_provider(folder)
    compile_c(
        "-shared", "-fPIC", f"-Wl,-soname,{cuda.name}", "-o", cuda, HERE / "../rdma/programs/fake_cuda.c"
    )
    compile_c("-o", program, HERE / "verbs_memory_rank.c", tools / "preload/libranksnap_verbs.so", cuda)
    return program


def write_sysfs(
    root,
    name="null0",
    gids=("fe80:0000:0000:0000:0000:0000:0000:0001",) * 2,
    lid=0,
    link="Ethernet",
    pkeys=(0xFFFF,),
    guid=1,
    slot=None,
):
    files = {"node_guid": f"{guid:016x}", "ports/1/state": "4: ACTIVE", "ports/1/lid": hex(lid)}
    files["ports/1/link_layer"] = link
    files |= {f"ports/1/pkeys/{index}": f"{key:#06x}" for index, key in enumerate(pkeys)}
    if slot:
        (root / name / slot).mkdir(parents=True)
        (root / name / "device").symlink_to(slot)
    for index, gid in enumerate(gids):
        files |= {
            f"ports/1/gids/{index}": gid,
            f"ports/1/gid_attrs/types/{index}": f"RoCE v{min(index + 1, 2)}",
        }
    for path, text in files.items():
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_text(text + "\n")
    return root


class Driver:
    """`verbs_driver.c` or `verbs_memory_rank.c`, as a job of one process."""

    def __init__(self, folder, command, **environment):
        control = folder / "ctl"
        control.mkdir(exist_ok=True)
        environment = {**os.environ, "RANKSNAP_CONTROL": control, "LD_LIBRARY_PATH": folder, **environment}
        self.child = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self.verbs = Verbs(control)
        self.processes = [Process(node="n1", pid=self.child.pid, job_pid=self.child.pid, name="driver")]

    def __enter__(self):
        self.tell("count")
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.child.kill()
        output, _ = self.child.communicate()
        assert failure or self.child.returncode == 0, output

    def tell(self, command):
        self.child.stdin.write(command + "\n")
        return int(self.child.stdout.readline())

    def wait_for_progress(self):
        before = self.tell("count")
        wait_until(lambda: self.tell("count") > before + 2, "messages to move")

    def pause(self):
        report = self.verbs.drain(self.processes, 30)
        self.verbs.seal(self.processes, [report], 30)
        return report

    def restore(self):
        self.tell("restore")
        self.verbs.connect(self.processes, [self.verbs.rebuild(self.processes)])
