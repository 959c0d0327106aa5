from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from ranksnap.model.host import Endpoint
from ranksnap.model.relocation import View, relocate
from ranksnap.model.whereabouts import HostNames, NetworkUse, Swap, Whereabouts
from ranksnap.node.network.names import merged
from tests.model.test_placement import footprint, host, tcp

BRIDGE = "172.17.0.1"


def node(number, **more):
    names = (HostNames(ip="127.0.1.1", names=(f"n{number}",)),)
    return host(eth0=f"10.0.0.{number}", **more).replace(names=names)


def saved(on, whereabouts=None, *sockets, services=()):
    use = NetworkUse(whereabouts=whereabouts or Whereabouts(), services=services)
    return footprint(on.address, *sockets).replace(host=on, network=use)


@settings(deadline=None, max_examples=50)
@given(st.lists(st.permutations(range(1, 7)), min_size=2, max_size=6))
def test_an_address_and_a_name_lead_to_their_first_owner_however_the_job_moves(places):
    members, owners = [None] * 3, {}
    for old, new in pairwise(places):
        owners = {number: at for at, number in enumerate(old[:3])} | owners
        footprints = [saved(node(n, docker0=BRIDGE), member) for n, member in zip(old, members, strict=False)]
        relocations = relocate(footprints, [node(number, docker0=BRIDGE) for number in new[:3]])
        members = [relocation.whereabouts for relocation in relocations]
    for at, member in enumerate(members):
        view = View(relocations, at)
        leads = {address.ip: address.real for _, address in view.known()}
        assert all(leads[f"10.0.0.{number}"] == f"10.0.0.{new[owner]}" for number, owner in owners.items())
        assert [(number, a.real) for number, a in view.known() if a.ip == BRIDGE] == [(0, BRIDGE)]
        assert member.shown()[f"10.0.0.{new[at]}"].ip == f"10.0.0.{places[0][at]}"
        assert {name: line.ip for line in view.names() for name in line.names} == {
            f"n{number}": "127.0.1.1" if owner == at else f"10.0.0.{places[0][owner]}"
            for number, owner in owners.items()
        }


def test_services_are_what_listened_when_the_job_left_and_what_it_was_connected_to():
    connections = tcp("10.0.0.2:40000", "10.0.0.1:6379"), tcp("10.0.0.2:80"), tcp("10.0.0.2:80", "10.0.0.1:5")
    footprints = [saved(node(1), services=(("udp", 53),)), saved(node(2), None, *connections)]
    first, second = (r.whereabouts for r in relocate(footprints, [node(3), node(2)]))
    assert first.addresses[0].services == (("tcp", 6379), ("udp", 53))

    footprints = [saved(node(3), first, services=(("tcp", 22),)), saved(node(2), second)]
    further, home = (relocate(footprints, [node(n), node(2)])[0].whereabouts for n in (4, 1))
    assert [a.services for a in further.addresses] == [first.addresses[0].services, (("tcp", 22),), ()]
    assert [a.services for a in home.addresses] == [(), (("tcp", 22),)]


def test_a_socket_gets_its_known_port_back_and_then_its_new_one():
    last = Whereabouts(swaps=(Swap(protocol="tcp", ports=(40000, 41000)),))
    own, peer = relocate([saved(node(1)), saved(node(2), last)], [node(2), node(1)])
    swaps = (Swap(protocol="tcp", ports=(40000, 42000)),)
    view = View([own, peer.replace(whereabouts=peer.whereabouts.replace(swaps=swaps))], 0)

    def carried(ip, protocol="tcp"):
        return str(view.carry(protocol, Endpoint(ip=ip, port=41000), remote=True))

    assert carried("10.0.0.2") == "10.0.0.1:42000"
    assert carried("10.0.0.2", "udp") == "10.0.0.1:41000"
    assert [carried(ip) for ip in ("10.0.0.1", "127.0.0.1", "10.9.9.9")] == [
        "10.0.0.2:41000",
        "127.0.0.1:41000",
        "10.9.9.9:41000",
    ]


def test_a_pinned_name_is_taken_out_of_the_nodes_own_hosts_file_and_stays_a_name():
    pinned = [HostNames(ip="10.0.0.2", names=("n2", "evil\n10.6.6.6 bank", "localhost"))]
    hosts = b"127.0.0.1 localhost # here\r\n127.0.1.1\tN2\n\nnonsense\n10.0.0.9 db n2 caf\xe9\n"
    assert merged(pinned, hosts) == b"10.0.0.2 n2\n127.0.0.1 localhost\n10.0.0.9 db caf\xe9\n"
