import hashlib

import pytest

from ranksnap.model.errors import RanksnapError, Refused
from ranksnap.toolchain import apt


def repository(folder, label):
    """An unsigned archive of one package."""
    index = folder / "dists/stable/main/binary-amd64/Packages"
    index.parent.mkdir(parents=True)
    index.write_text("Package: one\nVersion: 1\nArchitecture: amd64\n")
    digest = hashlib.sha256(index.read_bytes()).hexdigest()
    (folder / "dists/stable/Release").write_text(
        f"Label: {label}\nSuite: stable\nComponents: main\nDate: Sat, 01 Jan 2022 00:00:00 UTC\n"
        f"SHA256:\n {digest} {index.stat().st_size} main/binary-amd64/Packages\n"
    )
    return f"file:{folder}"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The sources.list.d of an apt that knows nothing of this machine's."""
    for name in ("etc/sources.list.d", "etc/apt.conf.d", "lists/partial"):
        (tmp_path / name).mkdir(parents=True)
    settings = {"Dir::Etc": tmp_path / "etc", "Dir::State::Lists": tmp_path / "lists", "Dir::Cache": tmp_path}
    settings |= {"APT::Architecture": "amd64", "APT::Sandbox::User": "root"}
    (tmp_path / "apt.conf").write_text("".join(f'{key} "{value}";\n' for key, value in settings.items()))
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.delenv("RANKSNAP_DEBIAN_MIRROR", raising=False)
    (tmp_path / "etc/sources.list.d/a.list").write_text(
        f"deb [trusted=yes] {repository(tmp_path / 'security', 'Debian-Security')} stable main\n"
    )
    return tmp_path / "etc/sources.list.d"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("debian.list", "deb [trusted=yes] {uri} stable main\n"),
        ("debian.sources", "Types: deb\nURIs: {uri}\nSuites: stable\nComponents: main\nTrusted: yes\n"),
        ("debian.list", "deb [trusted=yes] mirror+file:{mirrors} stable main\n"),
    ],
)
def test_the_mirror_is_found_in_each_form_of_source(sources, tmp_path, name, text):
    uri = repository(tmp_path / "debian", "Debian")
    (tmp_path / "mirrors").write_text(f"# nearest first\n{uri}\tpriority:1\n")
    (sources / name).write_text(text.format(uri=uri, mirrors=tmp_path / "mirrors"))
    assert apt.mirror(print).rstrip("/") == uri


def test_a_machine_without_a_debian_source_is_told_to_name_one(sources, monkeypatch):
    with pytest.raises(Refused, match="RANKSNAP_DEBIAN_MIRROR"):
        apt.mirror(print)
    monkeypatch.setenv("RANKSNAP_DEBIAN_MIRROR", "file:/srv/debian")
    assert apt.mirror(print) == "file:/srv/debian"


def test_nothing_is_taken_from_an_archive_that_debian_did_not_sign(sources, tmp_path):
    with pytest.raises(RanksnapError, match="not signed"):
        apt.Suite("deb", repository(tmp_path / "debian", "Debian"), "stable", tmp_path / "suite")


def test_only_packages_that_are_not_installed_are_missing():
    assert apt.missing(["dpkg", "no-such-package"]) == ["no-such-package"]
