import pytest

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
