import pytest

from ranksnap.cli import hydra
from ranksnap.cli.mpirun import hosts
from ranksnap.model.errors import BadUsage


def test_hosts_come_from_options_and_from_files_as_people_save_them(tmp_path):
    file = tmp_path / "hosts"
    file.write_bytes("\ufeffc slots=2\r\n\r\n# spare\r\n  me@d  # slow\r\n".encode())
    assert list(hosts(["-H", "a:2,b", f"--hostfile={file}", "-np", "4", "solver"])) == ["a", "b", "c", "d"]


def test_a_hostfile_that_is_missing_is_named(tmp_path):
    with pytest.raises(BadUsage, match=r"cannot read the hostfile .*absent"):
        list(hosts(["--hostfile", str(tmp_path / "absent")]))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--host a -np 1 ./serve --host 0.0.0.0", "a"),
        ("--mca pml ucx -x A=1 --oversubscribe --host=a --tag-output serve --hostfile absent", "a"),
        ("--some-new-flag -H a one -H x : -np 2 -H b two", "a b"),
    ],
)
def test_a_programs_own_host_option_names_no_node(line, named):
    assert list(hosts(line.split())) == named.split()


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("-hosts a:2,b ./solve -hosts x", "a b"),
        ("-genv A 1 -genv B=2 -l -envall --HOSTS=a,b -env C -1 -n 2 solve", "a b"),
        ("-hosts a:2,b:2,c -n 3 solve", "a b"),
        ("-hosts a,a,b -np 2 solve", "a"),
        ("-hosts a,b,c -ppn 2 -n 4 solve", "a b"),
        ("-hosts a,b,c -n 1 one -n 9 : -n 1 two", "a b"),
        ("-configfile all", ""),
    ],
)
def test_mpich_has_only_the_hosts_that_get_a_rank(line, used):
    assert hydra.hosts(line.split()) == used.split()


def test_mpich_takes_its_hosts_from_a_file_that_an_option_or_a_variable_names(tmp_path, monkeypatch):
    (tmp_path / "given").write_text("a:2 binding=user:0,1\n# spare\nb\nc\n")
    (tmp_path / "usual").write_text("d\n")
    monkeypatch.setenv("HYDRA_HOST_FILE", str(tmp_path / "usual"))
    assert hydra.hosts(["-f", str(tmp_path / "given"), "-n", "3", "solve"]) == ["a", "b"]
    assert hydra.hosts(["solve"]) == ["d"]
    assert hydra.hosts(["-host", "e", "solve"]) == ["e"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [("-hosts a,b,a solve", "a is named twice"), ("-hosts a,b -rankmap (vector,(1,1,1)) solve", "-rankmap")],
)
def test_an_mpich_job_whose_nodes_would_not_all_join_once_is_refused(line, reason):
    with pytest.raises(BadUsage, match=reason):
        hydra.hosts(line.split())
