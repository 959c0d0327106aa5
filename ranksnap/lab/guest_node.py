"""A node that is a QEMU guest with Soft-RoCE, which does not work between network namespaces."""

import shlex
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ranksnap.lab import guest_command, guest_shell
from ranksnap.lab.agent import agent_environment
from ranksnap.lab.daemon import Daemon
from ranksnap.lab.guest_image import TOOLS, GuestImage
from ranksnap.lab.network import HUB_ADDRESS, MTU, PREFIX_LENGTH, Hub
from ranksnap.lab.node import Node, RunningNode
from ranksnap.lab.relay import tcp_socket_beside
from ranksnap.model.errors import Unavailable
from ranksnap.toolchain.commands import search_path, tail

_MEMORY_MIB = 2048
# Told that `rep movsb` is fast, a guest copies memory with it, and the emulator does that byte by byte.
_PROCESSOR = "max,-erms,-fsrm"
_AGENT_SECONDS = 480
_TIMED_OUT = 124
# Each of these spares the emulator work. An init that fails ends QEMU, with the reason in its log.
# Not tsc=reliable: a busy host spoils its calibration, and the kernel must be free to notice that.
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off no5lvl init_on_alloc=0 "
    "apparmor=0 audit=0 cryptomgr.notests no_timer_check"
)


def _quoted(path: Path) -> str:
    """For a list of QEMU options, which commas divide."""
    return str(path).replace(",", ",,")


class GuestNode(Node):
    def __init__(self, home: Path, hub: Hub, number: int) -> None:
        super().__init__(home, hub, number)
        self._qemu = Daemon(home, self.name)

    def own_settings(self) -> dict[str, str]:
        return {
            "RANKSNAP_NODE_DIR": "/var/lib/ranksnap",
            "RANKSNAP_TOOLS": TOOLS,
            # With Soft-RoCE's other GID, UCX drops its own datagrams and gives up after 30 s.
            "UCX_IB_GID_INDEX": "0",
        }

    def boot(self, emulator: list[str], image: GuestImage, store: str) -> None:
        """Starts QEMU, unless it is running."""
        if self._qemu.process:
            return
        lab = self.home / "lab"
        shared = {"share": self.home / "share"} | ({} if "://" in store else {"store": Path(store)})
        self._write_configuration(shared)
        self.hub.plug(self.name, f"tuntap add {self.name} mode tap")
        machine = [
            *(*emulator, "-accel", "tcg", "-cpu", _PROCESSOR, "-m", str(_MEMORY_MIB)),
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *("-kernel", str(image.kernel), "-initrd", str(image.initrd)),
            *("-append", f"{_KERNEL_OPTIONS} NODE={self.name}"),
            *("-drive", f"file={_quoted(image.disk)},format=raw,if=virtio,snapshot=on"),
            *("-netdev", f"tap,id=lab,ifname={self.name},script=no,downscript=no,vhost=off"),
            *("-device", f"virtio-net-pci,netdev=lab,romfile=,mac=02:77:00:00:00:{self.number:02x}"),
        ]
        for tag, folder in (shared | {"lab": lab, "logs": self._qemu.log.parent}).items():
            folder.mkdir(parents=True, exist_ok=True)
            machine += ["-virtfs", f"local,path={_quoted(folder)},mount_tag={tag},security_model=none"]
        self._qemu.start([*self.hub.holder.enter(), *machine], {"PATH": search_path(), "TMPDIR": str(lab)})

    def _write_configuration(self, shared: Mapping[str, Path]) -> None:
        lines = [shlex.join(["share", tag, str(folder)]) for tag, folder in shared.items()]
        lines += ["share logs /logs", f"address={self.address}", f"prefix_length={PREFIX_LENGTH}"]
        lines += [f"hub={HUB_ADDRESS}", f"mtu={MTU}", ""]
        (self.home / "lab" / f"{self.name}.conf").write_text("\n".join(lines))

    def _connect(self) -> socket.socket:
        connection = tcp_socket_beside(self.hub.holder.running_pid)
        # So that a command on a guest that has died ends too.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 5)
        try:
            connection.connect((self.address, guest_shell.PORT))
        except OSError:
            connection.close()
            raise
        return connection

    def _answers(self) -> bool:
        try:
            self._connect().close()
        except OSError:
            return False
        return True

    def start(self, settings: Mapping[str, str]) -> RunningNode:
        qemu = self._qemu.wait_until(self._answers)
        script = ["timeout", str(_AGENT_SECONDS), "bash", "/lab/agent.sh", str(time.time())]
        code, output = guest_command.capture(self._connect, script, agent_environment(settings))
        if code != 0:
            log = self._qemu.log.with_name(f"{self.name}-agent.log")
            last_words = tail((log.read_text(errors="replace") if log.exists() else "") + output)
            what = f"was not ready after {_AGENT_SECONDS} s" if code == _TIMED_OUT else "did not start"
            raise Unavailable(f"the agent of {self.name} {what}. Its log, {log}, ends:\n{last_words}")
        return RunningNode(name=self.name, address=self.address, agent_pid=output.split()[-1], pid=qemu.pid)

    def become(self, command: Sequence[str], settings: Mapping[str, str]) -> NoReturn:
        if not self._qemu.process:
            raise Unavailable(f"the lab's {self.name} is not running. Run `ranksnap lab up`.")
        try:
            sys.exit(guest_command.attach(self._connect, command, settings))
        except BrokenPipeError:
            raise
        except OSError as error:
            raise Unavailable(f"lost {self.name}: {error}. Its console is in {self._qemu.log}.") from None

    def stop(self) -> None:
        self._qemu.stop()
