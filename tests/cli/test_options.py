import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from ranksnap.cli import options, output
from ranksnap.model.errors import BadUsage
from tests.cluster import Cluster


def test_lengths_of_time():
    texts = ["90", "0.5", "500ms", "1h30m", "2d"]
    assert [options.seconds(text, "--x") for text in texts] == [90, 0.5, 0.5, 5400, 172_800]
    for text in (
        "",
        "0",
        "0s",
        "-1",
        "nan",
        "inf",
        "5 s",
        "1h30",
        "1mss",
        "m1ss",
        "9" * 400,
        "9" * 400 + "s",
    ):
        with pytest.raises(BadUsage, match="--x"):
            options.seconds(text, "--x")


def test_moments():
    assert options.moment("2026-03-01T12:00+01:00", "--x") == datetime(2026, 3, 1, 11, tzinfo=UTC)
    assert options.moment("2026-03-01", "--x") == datetime(2026, 3, 1).astimezone()
    assert abs(datetime.now(UTC) - options.moment("2h", "--x") - timedelta(hours=2)) < timedelta(minutes=1)
    for text in ("", "yesterday", "2026-13-01", "999999999w"):
        with pytest.raises(BadUsage, match="--x"):
            options.moment(text, "--x")


def test_maps():
    assert options.pairs(["n1=n2,n2=n1", "a=b"], "--map") == {"n1": "n2", "n2": "n1", "a": "b"}
    for text in ("", "n1", "n1=", "n1=a,n1=b", "n1=a,n2=a"):
        with pytest.raises(BadUsage, match="--map"):
            options.pairs([text], "--map")


def test_text_is_no_formula_in_csv_and_no_command_to_a_terminal(capsys):
    output.print_csv([["=cmd()", " +1", "@access", "-x", "a,=b", -1.5]])
    output.Table().print([["\x1b[2J\x9b\nnext"]])
    assert capsys.readouterr().out.splitlines() == [
        "'=cmd(),' +1,'@access,'-x,\"a,=b\",-1.5",
        "\\x1b[2J\\x9b next",
    ]


def test_run_loads_none_of_the_large_libraries():
    script = "import sys, ranksnap.cli.main as m; m._dispatch(['run', '--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    large = {"temporalio", "sqlalchemy", "fastapi", "httpx", "opentelemetry", "rich"}
    assert large.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize("wrapper", ["run", "mpirun"])
def test_a_wrapped_programs_help_and_json_are_its_own_where_the_dashes_were_left_out(tmp_path, wrapper):
    (config := tmp_path / "ranksnap.toml").write_text("this is no TOML\n")
    ranksnap = Cluster(tmp_path, config=config).ranksnap
    theirs = ranksnap(wrapper, "--detach", "--job", "a", "true", "--help", "--json", check=False)
    assert (theirs.stdout, config.name in theirs.stderr) == ("", True), theirs
    assert config.name in ranksnap(wrapper, "--job", "a", "--json", "true", check=False).json["error"]
    assert (
        "--nonsense" in Cluster(tmp_path).ranksnap(wrapper, "--nonsense", "--json", check=False).json["error"]
    )
    assert "Examples" in ranksnap(wrapper, "--job", "a", "--help").stdout
