"""Holds one of each thing that cannot be saved, each in a process of its own that bears the kind's name.

`expected` gets words of the refusal, by name. The folder must hold what `outside` connects to.
"""

import ctypes
import fcntl
import json
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
KINDS = {}


def refused(words):
    return lambda hold: KINDS.update({hold.__name__: (words, hold)})


def connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def unix(kind, name):
    sock = socket.socket(socket.AF_UNIX, kind)
    sock.connect(name)
    return sock


def in_a_thread(action):
    done = threading.Event()
    threading.Thread(target=lambda: (action(), done.set(), time.sleep(9999))).start()
    done.wait()


def fork(action=lambda: None):
    """Returns once the child has done it."""
    done, tell = os.pipe()
    if not (pid := os.fork()):
        action()
        os.write(tell, b"x")
        time.sleep(9999)
    os.read(done, 1)
    return pid


@refused("/dev/fuse open")
def device():
    return os.open("/dev/fuse", os.O_RDONLY)


@refused("an io_uring")
def io_uring():
    assert libc.syscall(425, 1, bytes(120)) >= 0


@refused("the terminal /dev/pts/")
def terminal():
    return os.open(os.readlink("terminal"), os.O_RDWR | os.O_NOCTTY)


@refused("first open, which was removed but lives on")
def other_name():
    os.open("first", os.O_CREAT)
    os.link("first", "second")
    os.unlink("first")


@refused("/queue open, which is on none of the job's mounts")
def message_queue():
    assert libc.mq_open(b"/queue", os.O_CREAT | os.O_RDWR, 0o600, None) >= 0


@refused("has locked a file that it has mapped and closed")
def mapped_lock():
    with open("locked", "w+b") as file:
        file.truncate(4096)
        fcntl.flock(file, fcntl.LOCK_EX)
        libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)


@refused("holds a uts namespace")
def namespace_file():
    os.open("/proc/1/ns/uts", os.O_RDONLY)


@refused("an epoll set")
def stale_epoll():
    poll, (out, _) = select.epoll(), os.pipe()
    poll.register(out)
    fork(poll.close)
    os.close(out)
    return poll


@refused("unread inotify events")
def unread_events():
    os.mkdir("watched")
    libc.inotify_add_watch(libc.inotify_init(), b"watched", 0x100)
    os.mkdir("watched/new")


@refused("an inotify watch")
def watch_on_proc():
    libc.inotify_add_watch(libc.inotify_init(), b"/proc/version", 2)


@refused("a pidfd")
def outside_pidfd():
    os.pidfd_open(1)


@refused("a pipe in packet mode")
def packet_pipe():
    os.pipe2(os.O_DIRECT)


@refused("fifo) that leads outside the job")
def outside_fifo():
    os.open("fifo", os.O_WRONLY)


@refused("that leads outside the job")
def outside_stream():
    return unix(socket.SOCK_STREAM, "stream")


@refused("that leads outside the job")
def outside_packets():
    return unix(socket.SOCK_SEQPACKET, "packets")


@refused("a Unix listener")
def unix_unaccepted():
    listener = socket.create_server("listener", family=socket.AF_UNIX)
    (early := unix(socket.SOCK_STREAM, "listener")).send(b"x")
    return listener, early


@refused("with credentials")
def credentials():
    sender, receiver = socket.socketpair()
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    sender.send(b"x")
    return sender, receiver


@refused("an unread empty message")
def empty_datagram():
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    sender.send(b""), sender.send(b"behind it")
    return sender, receiver


@refused("would lose its sender's address")
def named_sender():
    sender, receiver = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in "ab")
    sender.bind("sender"), receiver.bind("receiver")
    sender.sendto(b"x", "receiver")
    return sender, receiver


@refused("has not yet received the eventfd")
def sent_eventfd():
    sender, receiver = socket.socketpair()
    socket.send_fds(sender, [b"x"], [os.eventfd(0)])
    return sender, receiver


@refused("127.0.0.1:7504, where a connection is waiting to be accepted")
def tcp_unaccepted():
    return socket.create_server(("127.0.0.1", 7504)), socket.create_connection(("127.0.0.1", 7504))


@refused("with data still to send")
def closed_sender():
    sender, receiver = connection()
    sender.send(bytes(32 << 20), socket.MSG_DONTWAIT)
    sender.close()
    return receiver


@refused("unread urgent data")
def urgent_data():
    sender, receiver = connection()
    sender.send(b"x", socket.MSG_OOB)
    return sender, receiver


@refused("SO_ZEROCOPY")
def zero_copy():
    (sock := socket.socket()).setsockopt(socket.SOL_SOCKET, 60, 1)
    return sock


@refused("the link-local address fe80::1")
def link_local():
    sock = socket.socket(socket.AF_INET6)
    sock.setsockopt(socket.IPPROTO_IP, 15, 1)  # IP_FREEBIND
    sock.bind(("fe80::1", 0, 0, socket.if_nametoindex("lo")))
    return sock


@refused("a corked UDP socket")
def corked():
    (sock := socket.socket(type=socket.SOCK_DGRAM)).setsockopt(socket.IPPROTO_UDP, 1, 1)
    return sock


@refused("the multicast group 239.1.2.3")
def multicast():
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.setsockopt(
        0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.1.2.3") + socket.inet_aton("127.0.0.1")
    )
    return sock


@refused("the multicast group ff02::123")
def multicast6():
    sock = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    group = socket.inet_pton(socket.AF_INET6, "ff02::123") + struct.pack("I", socket.if_nametoindex("lo"))
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, group)
    return sock


@refused("unread netlink messages")
def unread_netlink():
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    sock.send(struct.pack("IHHII", 16, 1, 5, 0, 0))  # a request for nothing but an acknowledgement
    return sock


@refused("the family AF_PACKET")
def packet_socket():
    return socket.socket(socket.AF_PACKET, socket.SOCK_RAW)


@refused("its own mount namespace")
def own_mounts():
    assert libc.unshare(0x20000) == 0


@refused("its own IPC namespace")
def own_ipc():
    assert libc.unshare(0x8000000) == 0


@refused("its own PID namespace")
def own_pids():
    assert libc.unshare(0x20000000) == 0


@refused("its own hostname namespace")
def thread_hostname():
    in_a_thread(lambda: libc.unshare(0x4000000))


@refused("a thread with descriptors of its own")
def thread_files():
    in_a_thread(lambda: libc.unshare(0x400))


@refused("after its main thread has exited")
def leader_exited():
    threading.Timer(9999, print).start()
    return lambda: libc.syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)


@refused("is traced by process")
def traced():
    assert libc.ptrace(0x4206, fork(), None, None) == 0


@refused("a blocked SIGTRAP")
def trapped():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
    signal.raise_signal(signal.SIGTRAP)


@refused("signals a thread that has ended")
def orphaned_timer():
    def make():
        event = struct.pack("qiii44x", 0, 12, 4, threading.get_native_id())
        libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(ctypes.c_void_p()))

    threading.Thread(target=make).start()


@refused("was adopted from another session")
def own_subreaper():
    libc.prctl(36, 1, 0, 0, 0)
    os.symlink("/bin/sleep", "own_subreaper")
    subprocess.run(["sh", "-c", "./own_subreaper 9999 &"], start_new_session=True)


@refused("a process group that its leader has left")
def left_group():
    first = os.getpgrp()
    os.setpgid(0, 0)
    fork()
    os.setpgid(0, first)


def start(name, hold):
    ready, tell = os.pipe()
    if not os.fork():
        libc.prctl(15, name.encode(), 0, 0, 0)
        held = hold()
        os.write(tell, b"x")
        held() if callable(held) else time.sleep(9999)
    os.close(tell)
    assert os.read(ready, 1), name
    os.close(ready)


def main():
    for name, (_, hold) in KINDS.items():
        start(name, hold)
    with open("next", "w") as file:
        json.dump({name: words for name, (words, _) in KINDS.items()}, file)
    os.rename("next", "expected")
    time.sleep(9999)


main()
