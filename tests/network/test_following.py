"""A job's names, addresses and ports, through moves in the lab."""

import os
from pathlib import Path

import pytest

from ranksnap.toolchain.commands import run
from tests.cluster import wait_until
from tests.exchange import JOBS
from tests.network.obedient import Obedient

N1, N2, N3, N4 = (f"10.77.0.{number}" for number in range(1, 5))


@pytest.fixture
def ipv6(lab):
    def change(verb, *more):
        for node in lab.nodes:
            lab.exec(node, "ip", "address", verb, f"fd77::{node[1:]}/64", "dev", "eth0", *more)

    change("add", "nodad")
    yield
    change("delete")


@pytest.fixture
def forgotten(lab):
    """Takes a node's name out of every node's /etc/hosts, as when a machine is given back."""
    hosts = lab.home / "lab/hosts"
    whole = hosts.read_text()
    yield lambda node: hosts.write_text(whole.replace(node, "gone"))
    hosts.write_text(whole)


def knows_itself_and_its_peer(member, number, peer, word):
    ip, ip6 = f"10.77.0.{number}", f"fd77::{number}"
    assert member("import psutil\n[a.address for a in psutil.net_if_addrs()['eth0'][:2]]") == [ip, ip6]
    assert member("address_of('eth0'), socket.gethostbyname(socket.gethostname())") == [ip, ip]
    for host, shown in ((f"n{number}", ip), (ip6, ip6), ("::", ip)):
        assert (at := member(f"serve({word!r}, {host!r})"))[0] == (shown if host != "::" else host)
        assert peer(f"call({shown!r}, {at[1]})") == word
    assert peer(f"call('::ffff:{ip}', {at[1]}), call('n{number}', {at[1]})") == [word, word]
    assert member(f"call({ip!r}, {at[1]}), call('localhost', {at[1]})") == [word, word]
    for host in (ip, ip6):
        port = member(f"serve_datagrams({word!r}, {host!r})")[1]
        assert peer(f"send({host!r}, {port})") == [word, host, port]


def test_every_name_and_address_leads_to_its_node_after_a_swap_and_further_moves(new_job, ipv6, forgotten):
    job = new_job(Obedient).start("n1", "n2")
    a, b = job.members
    port, datagrams = a(f"serve('a', {N1!r})")[1], a("serve_datagrams('a')")[1]
    b(f"""
        line = socket.create_connection(("n1", {port}))
        wire = socket.socket(type=socket.SOCK_DGRAM)
        wire.settimeout(20)
        wire.connect(("n1", {datagrams}))
    """)

    def all_is_well():
        assert b(f"ask(line), call('n1', {port})") == ["a", "a"]
        word, sender = b("wire.send(b'.')\njson.loads(wire.recv(99))")
        assert (word, sender[0]) == ("a", N2)
        knows_itself_and_its_peer(a, 1, b, "a")
        knows_itself_and_its_peer(b, 2, a, "b")

    job.move(n1="n2", n2="n1")
    all_is_well()
    job.move(n2="n3")
    job.kill_keeper("n3")
    all_is_well()
    # The job learns of n3 here, as a static program that lists its interfaces would.
    assert b(f"reach('n3', {port})") == ["a", N3]
    job.move(n3="n4", n1="n3")
    forgotten("n1")
    all_is_well()
    assert b(f"reach('n3', {port}), socket.gethostbyaddr({N1!r})[0]") == [["a", N3], "n1"]


def test_a_service_stays_on_the_node_that_the_job_has_left_and_other_jobs_see_no_change(new_job):
    outside = new_job(Obedient).start("n1", "n3")
    left, new = outside.members
    database, names = left("serve('database')")[1], left("serve_datagrams('names')")[1]
    neighbour = new("serve('neighbour')")[1]
    job = new_job(Obedient).start("n1", "n2")
    a, b = job.members
    master, datagrams = a("serve('master', '', 7601)")[1], a("serve_datagrams('a')")[1]
    b(f"wire = socket.socket(type=socket.SOCK_DGRAM)\nwire.settimeout(20)\nwire.connect(('n1', {names}))")

    job.move(n1="n3")
    for member in (a, b):
        assert member(f"reach('n1', {master}), reach('n1', {database})") == [["master", N1], ["database", N1]]
        assert member(f"send({N1!r}, {names}), reach('n3', {neighbour})") == [
            ["names", N1, names],
            ["neighbour", N3],
        ]
    assert b("wire.send(b'.')\njson.loads(wire.recv(99))[0]") == "names"
    assert "Address already in use" in a(f"serve('late', '', {database})")
    assert a(f"serve('late', '127.0.0.1', {database})") == ["127.0.0.1", database]

    assert new(f"call('n1', {master})").startswith("ConnectionRefusedError")
    assert new("address_of('eth0'), serve('x', 'n3')[0]") == [N3, N3]
    assert left(f"reach('n3', {master}), send({N3!r}, {datagrams})[0]") == [["master", N3], "a"]


def test_ports_that_the_kernel_chose_never_block_a_move_and_those_asked_for_do(new_job):
    job = new_job(Obedient).start("n1", "n2")
    a, b = job.members
    ports = a("[serve(n, 'n1' if n % 2 else '')[1] for n in range(100)]")
    datagrams = a("[serve_datagrams(n)[1] for n in range(3)]")
    b(f"lines = [socket.create_connection(('n1', port)) for port in {ports[:4]}]\n0")
    a(f"lines = [socket.create_connection(('localhost', {ports[0]}))]\n0")
    # The numbers are of the kind that the kernel chooses.
    asked = a("port = socket.create_server(('', 0)).getsockname()[1]\nserve('asked', '', port)")[1]
    asked_udp = a("serve_datagrams('asked', '', port)")[1]
    crowd = new_job(Obedient).start("n3").members[0]
    crowd(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        held = [socket.create_server(("", port)) for port in {[asked, *ports[:50]]}]
        held += [udp := socket.socket(type=socket.SOCK_DGRAM)]
        udp.bind(("", {asked_udp}))
        held += [socket.create_server(("", 0)) for _ in range(950)]
        [serve_datagrams("crowd", "", port) for port in {datagrams}]
    """)

    refused = job.attempt("migrate", node_map={"n1": "n3"})
    assert {step.step for step in refused.steps} == {"preflight", "check-target"}
    assert [line.partition(" is in use on n3")[0] for line in refused.error.splitlines()] == [
        f"port {asked}",
        f"UDP port {asked_udp}",
    ]

    def all_is_well():
        assert b(f"[call('n1', port) for port in {[*ports, asked]}]") == [*range(100), "asked"]
        assert b(f"[send({N1!r}, port) for port in {datagrams}]") == [
            [n, N1, p] for n, p in enumerate(datagrams)
        ]
        assert b("[ask(line) for line in lines]") == [0, 1, 2, 3]
        assert a(f"ask(lines[0]), call('localhost', {ports[0]})") == [0, 0]

    crowd("held[0].close(), udp.close()")
    moved = job.move(n1="n3")
    assert any("more ports have changed" in step.note for step in moved.steps)
    all_is_well()
    # The restore bound them all by number, and the job has left a thousand services behind.
    second = new_job(Obedient).start("n4").members[0]
    second(f"held = [socket.create_server(('', port)) for port in {ports[40:60]}]\n0")
    job.move(n3="n4")
    all_is_well()


def test_the_kernel_gives_the_job_no_port_that_leads_to_a_service(new_job, ipv6):
    draw = """
        def draw(kind, host):
            sock = socket.socket(family_of(host), kind)
            sock.bind((host, 0))
            if kind == socket.SOCK_STREAM:
                sock.listen()
            return sock
        0
    """
    kinds = ("socket.SOCK_STREAM", "socket.SOCK_DGRAM")
    crowd, job = new_job(Obedient).start("n1").members[0], new_job(Obedient).start("n1")
    (member,) = job.members
    crowd(draw), member(draw)
    crowd(f"held = {{kind: [draw(kind, '::') for _ in range(400)] for kind in [{', '.join(kinds)}]}}\n0")
    job.move(n1="n2")
    for kind in kinds:
        services = crowd(f"[sock.getsockname()[1] for sock in held[{kind}]]")
        for host in ("", "::", N1, "fd77::1"):
            drawn = member(f"[draw({kind}, {host!r}).getsockname()[1] for _ in range(2000)]")
            assert len(set(drawn)) > 1000 and not set(drawn) & set(services), (kind, host)


def test_a_job_follows_its_neighbour_to_a_node_where_that_keeps_its_ports_from_the_kernel(new_job):
    follower = new_job(Obedient).start("n1", "n3")
    server, client = follower.members
    # Of the kind that the kernel chooses. It gives the even ones to connections, such as the agents'.
    ports = [50001, 50003, 50005]
    server(f"[serve('tcp', '', port) for port in {ports}]")
    server(f"[serve_datagrams('udp', *at) for at in zip(['', '::', {N1!r}], {ports})]")
    new_job(Obedient).start("n1").move(n1="n2")
    # Were the held ports taken for services of n2, this job would be shut out of them.
    bystander = new_job(Obedient).start("n2")
    bystander.move(n2="n4")
    assert bystander.members[0](f"serve_datagrams('own', '', {ports[0]})") == ["0.0.0.0", ports[0]]

    follower.move(n1="n2")
    for port in ports:
        assert client(f"call({N1!r}, {port}), send({N1!r}, {port})[0]") == ["tcp", "udp"]


def test_a_socket_that_is_only_bound_is_saved_with_its_real_address(new_job):
    """CRIU asks such a socket for its address, from inside the job's PID namespace."""
    job = new_job(Obedient).start("n1")
    (member,) = job.members
    bound = member("idle = socket.socket()\nidle.bind(('n1', 0))\nidle.getsockname()")
    job.move(n1="n2")
    job.move(n2="n3")
    assert member("idle.listen()\nsocket.create_connection(idle.getsockname()).getpeername()") == bound


def test_a_client_outside_the_job_is_reset_when_it_stops(new_job):
    job = new_job(Obedient).start("n1")
    client = new_job(Obedient).start("n2").members[0]
    port = job.members[0]("serve('job')")[1]
    assert client(f"line = socket.create_connection(('n1', {port}))\nask(line)") == "job"
    waiting = client.begin("line.recv(1)")
    job.do("checkpoint")
    assert not waiting.exists()
    job.do("checkpoint", stop=True)
    wait_until(waiting.exists, "the reset", timeout=20)
    assert "ConnectionResetError" in waiting.read_text()


def test_a_static_program_connects_anew_after_each_move_and_leaves_nothing_behind(lab, new_job):
    job = new_job()
    run("gcc", "-static", "-Wall", "-Wextra", "-Werror", "-o", job.folder / "rank", JOBS / "reconnects.c")
    lab.start(job.name, {"n1": ["./rank", 0, N1, 3], "n2": ["./rank", 1, N2, 3]}, cwd=job.folder)
    for round, node_map in enumerate(({}, {"n1": "n2", "n2": "n1"}, {"n1": "n3", "n2": "n4"})):
        if node_map:
            job.do("migrate", node_map=node_map)
            held = [os.readlink(fd) for fd in Path(f"/proc/{job.keeper(node_map['n1']).pid}/fd").iterdir()]
        (job.folder / f"round{round}").touch()
        lab.wait_for_log(job.name, f"finished round {round}", count=2)
    assert job.exit_codes() == [0, 0]
    assert "anon_inode:bpf_link" in held
    assert not [path for path in held if "/ranksnap-job-" in path and os.path.exists(path)]
