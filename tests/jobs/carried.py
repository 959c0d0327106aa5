"""Holds much that CRIU alone would drop, get wrong or fail on, and checks it whenever it is asked.

Each kind sets itself up, yields, and then asserts that it is as it was, again after every yield. When the
file `ask.N` appears, `answer.N` gets the kinds that are not. Arguments name the kinds; the default is all.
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
import sys
import threading
import time
import traceback

libc = ctypes.CDLL(None, use_errno=True)
ABSOLUTE = 1
KINDS = {}


def kind(steps):
    KINDS[steps.__name__] = steps


def times(value, interval=0):
    return struct.pack("4q", *divmod(int(interval * 1e9), 10**9), *divmod(int(value * 1e9), 10**9))


def timerfd(clock, flags, value, interval=0):
    fd = libc.timerfd_create(clock, 0)
    assert libc.timerfd_settime(fd, flags, times(value, interval), None) == 0
    return fd


def left(fd):
    libc.timerfd_gettime(fd, room := ctypes.create_string_buffer(32))
    seconds, nanoseconds = struct.unpack("4q", room)[2:]
    return seconds + nanoseconds / 1e9


def readable(fd, seconds=0):
    return bool(select.select([fd], [], [], seconds)[0])


def sleeper():
    thread = threading.Thread(target=time.sleep, args=(9999,), daemon=True)
    thread.start()
    return thread.native_id


@kind
def periodic_timerfd_that_has_expired():
    fd = timerfd(time.CLOCK_MONOTONIC, 0, 0.01, 0.01)
    while True:
        yield
        for _ in range(3):
            assert readable(fd, 5) and os.read(fd, 8)


@kind
def absolute_timerfd_that_is_not_set():
    fd = timerfd(time.CLOCK_MONOTONIC, ABSOLUTE, 1)
    os.read(fd, 8)
    while True:
        yield
        assert not readable(fd)


@kind
def absolute_timerfds_are_never_early_and_keep_to_the_wall_clock():
    steady, wall = time.monotonic() + 9999, time.time() + 9999
    by_steady, by_wall = timerfd(time.CLOCK_MONOTONIC, ABSOLUTE, steady), timerfd(0, ABSOLUTE, wall)
    while True:
        yield
        assert left(by_steady) + time.monotonic() > steady - 0.001
        before, rest, after = time.time(), left(by_wall), time.time()
        assert before - 0.2 < wall - rest < after + 0.2


@kind
def periodic_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 1, signal.SIGALRM])
    event = struct.pack("qii48x", 0, signal.SIGRTMIN + 1, 0)
    libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer := ctypes.c_void_p()))
    libc.timer_settime(timer, 0, times(0.01, 0.01), None)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    while True:
        yield
        for number in (signal.SIGRTMIN + 1, signal.SIGALRM) * 3:
            assert signal.sigtimedwait([number], 5)


@kind
def timer_on_a_threads_own_time():
    made, timer = threading.Event(), ctypes.c_void_p()

    def make():
        event = struct.pack("qiii44x", 0, signal.SIGUSR2, 4, threading.get_native_id())
        libc.timer_create(time.CLOCK_THREAD_CPUTIME_ID, event, ctypes.byref(timer))
        libc.timer_settime(timer, 0, times(9999), None)
        made.set()
        time.sleep(9999)

    def rest():
        room = ctypes.create_string_buffer(32)
        assert libc.timer_gettime(timer, room) == 0
        return struct.unpack("4q", room)[2] + struct.unpack("4q", room)[3] / 1e9

    threading.Thread(target=make, daemon=True).start()
    made.wait()
    while True:
        yield
        before, until = rest(), time.thread_time() + 0.05
        while time.thread_time() < until:
            pass
        assert before - rest() < 0.025


@kind
def eventfds():
    flags = os.EFD_NONBLOCK | os.EFD_SEMAPHORE
    counts = [
        (os.eventfd(n, mode), n, mode == flags) for n in (0, 1, 2, 7) for mode in (flags, os.EFD_NONBLOCK)
    ]
    os.eventfd_write(large := os.eventfd(0), 5 << 40)
    poll = select.epoll()
    poll.register(counts[2][0], select.EPOLLIN)
    while True:
        yield
        assert poll.poll(0) == [(counts[2][0], select.EPOLLIN)]
        for fd, count, semaphore in [*counts, (large, 5 << 40, False)]:
            assert os.get_blocking(fd) == (fd == large) != os.get_inheritable(fd)
            os.eventfd_write(fd, 2)
            taken = [os.eventfd_read(fd) for _ in iter(lambda fd=fd: readable(fd), False)]
            assert taken == ([1] * (count + 2) if semaphore else [count + 2])
            os.eventfd_write(fd, count)


@kind
def files_in_proc():
    tid, null = sleeper(), os.open("/dev/null", os.O_RDONLY)
    paths = (f"self/task/{tid}/stat", f"{tid}/status", "net/dev", "self/stat")
    files = [os.open(f"/proc/{path}", os.O_RDONLY) for path in paths]
    os.dup2(null, 300)
    described, folder = os.open("/proc/self/fdinfo/300", 0), os.open(f"/proc/self/task/{tid}", os.O_DIRECTORY)
    os.read(files[0], 1)
    while True:
        yield
        starts = [os.pread(fd, 20, 0).split()[0].decode() for fd in (*files, described)]
        assert starts == [str(tid), "Name:", "Inter-|", str(os.getpid()), "pos:"]
        assert os.lseek(files[0], 0, os.SEEK_CUR) == 1 and not os.get_inheritable(files[0])
        assert "comm" in os.listdir(folder)


@kind
def files_in_proc_of_the_dead():
    files = []
    thread = threading.Thread(target=lambda: files.append(os.open("/proc/thread-self/stat", os.O_RDONLY)))
    thread.start()
    thread.join()
    with subprocess.Popen(["true"]) as child:
        files.append(os.open(f"/proc/{child.pid}/stat", os.O_RDONLY))
    while True:
        yield
        for fd in files:
            assert libc.read(fd, ctypes.create_string_buffer(9), 9) == -1


@kind
def orphan_of_another_session():
    start = "sleep 9999 > /dev/null & echo $!"
    pid = int(subprocess.run(["sh", "-c", start], start_new_session=True, stdout=subprocess.PIPE).stdout)
    while True:
        yield
        with open(f"/proc/{pid}/stat") as file:
            assert file.read().split()[3] == "2"


@kind
def zombies():
    children = {code: subprocess.Popen(["sh", "-c", f"exit {code}"]) for code in (3, 128, 255)}
    while True:
        for code, child in children.items():
            assert os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT).si_status == code
        yield


@kind
def socket_options():
    listener = socket.create_server(("127.0.0.1", 0))
    near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    options = [
        (near, socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 20_000),
        (far, socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 4096),
        (datagrams, socket.IPPROTO_IPV6, socket.IPV6_TCLASS, 32),
        (datagrams, socket.SOL_SOCKET, 35, 1),  # SO_TIMESTAMPNS
        (netlink, 270, 5, 1),  # NETLINK_NO_ENOBUFS
    ]
    for sock, *option in options:
        sock.setsockopt(*option)
    while True:
        yield
        assert [sock.getsockopt(level, name) for sock, level, name, _ in options] == [o[3] for o in options]


@kind
def datagrams_to_a_service_of_the_node():
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sock.connect("log")
    while True:
        yield
        sock.send(b"line")


@kind
def unread_datagrams_keep_their_senders():
    receiver, *senders = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(4))
    for sock in (receiver, *senders[::2]):
        sock.bind(f"\0{os.urandom(8).hex()}")
    while True:
        sent = [(os.urandom(5), sender.getsockname() or None) for sender in senders]
        for sender, (message, _) in zip(senders, sent, strict=True):
            sender.sendto(message, receiver.getsockname())
        yield
        assert [receiver.recvfrom(9, socket.MSG_DONTWAIT) for _ in sent] == sent and not readable(receiver)


@kind
def descriptors_on_their_way():
    (sender, receiver), (out, into) = socket.socketpair(), os.pipe()
    inner, kept = socket.socketpair()
    sent = [out, inner.detach()]
    while True:
        for fd in sent:
            socket.send_fds(sender, [b"x"], [fd])
            os.close(fd)
        yield
        sent = [socket.recv_fds(receiver, 1, 1)[1][0] for _ in sent]
        os.write(into, b"a"), kept.send(b"b")
        assert [os.read(fd, 9) for fd in sent] == [b"a", b"b"]


@kind
def both_ends_of_a_pipe_on_their_way():
    (sender, receiver), ends = socket.socketpair(type=socket.SOCK_DGRAM), os.pipe()
    while True:
        for fd in ends:
            socket.send_fds(sender, [b"x"], [fd])
            os.close(fd)
        yield
        ends = [socket.recv_fds(receiver, 1, 1)[1][0] for _ in ends]
        os.write(ends[1], b"a")
        assert os.read(ends[0], 9) == b"a"


@kind
def unix_connection_that_is_not_accepted_yet():
    listener = socket.create_server(name := f"\0{os.urandom(8).hex()}", family=socket.AF_UNIX)
    while True:
        with socket.socket(socket.AF_UNIX) as near:
            near.connect(name)
            yield
            with listener.accept()[0] as far:
                assert near.send(b"x") and far.recv(9) == b"x"


@kind
def watches_locks_and_shared_memory():
    watch, pidfd = libc.inotify_init1(os.O_NONBLOCK), os.pidfd_open(os.getpid())
    os.mkdir("watched")
    assert libc.inotify_add_watch(watch, b"watched", 0x100) > 0  # IN_CREATE
    locked = open("locked", "w+b")  # noqa: SIM115
    locked.truncate(4096)
    fcntl.flock(locked, fcntl.LOCK_EX)
    maps = mmap.mmap(locked.fileno(), 0), mmap.mmap(-1, 4096)
    maps[1][0] = 7
    while True:
        yield
        os.mkdir(f"watched/{os.urandom(4).hex()}")
        assert os.read(watch, 99) and maps[1][0] == 7
        signal.pidfd_send_signal(pidfd, 0)
        assert subprocess.run(["flock", "-n", "locked", "true"]).returncode == 1


@kind
def lock_that_only_a_mapping_keeps():
    """As a JVM has on its file of counters."""
    libc.mmap.restype = ctypes.c_void_p
    with open("counters", "w+b") as file:
        file.truncate(4096)
        fcntl.flock(file, fcntl.LOCK_EX)
        page = libc.mmap(None, 4096, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
    while True:
        yield
        assert subprocess.run(["flock", "-n", "counters", "true"]).returncode == 1
        ctypes.memmove(page, word := os.urandom(8), 8)
        with open("counters", "rb") as file:
            assert file.read(8) == word


@kind
def terminal():
    master, slave = os.openpty()
    while True:
        os.write(master, b"typed\n")
        with open("terminal", "w") as file:
            file.write(os.ttyname(slave))
        yield
        assert os.read(slave, 99) == b"typed\n"


@kind
def removed_file_of_over_a_gibibyte():
    os.posix_fallocate(fd := os.open(".", os.O_TMPFILE | os.O_RDWR), 0, 1100 << 20)
    os.pwrite(fd, b"end", 1100 << 20)
    while True:
        yield
        assert os.pread(fd, 9, 1100 << 20) == b"end"


def main():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 1, signal.SIGALRM])  # before any thread
    kinds = {name: KINDS[name]() for name in sys.argv[1:] or KINDS}
    for steps in kinds.values():
        next(steps)
    for turn in range(99):
        while not os.path.exists(f"ask.{turn}"):
            time.sleep(0.02)
        wrong = {}
        for name, steps in kinds.items():
            try:
                next(steps)
            except Exception:
                wrong[name] = traceback.format_exc()
        with open("answer", "w") as file:
            json.dump(wrong, file)
        os.rename("answer", f"answer.{turn}")


main()
