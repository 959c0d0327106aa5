"""What a node refuses in an imported image. tests/storage/test_two_clusters.py has a real one."""

import io
import pwd
import socket
import stat
import struct
import tarfile

import pytest

from ranksnap.model.errors import Refused
from ranksnap.model.host import Owner
from ranksnap.node.agent import vetting
from ranksnap.node.criu.folder import message_types
from ranksnap.node.linux.caller import Caller
from ranksnap.node.state.image import Image, SavedJob
from ranksnap.node.state.keeper_protocol import Launch
from tests.storage.images import manifest_of

NOBODY = pwd.getpwnam("nobody")
UID, GID = NOBODY.pw_uid, NOBODY.pw_gid
CALLER = Caller(
    **{"pid": 7, "uid": UID, "gid": GID, "groups": (), "cgroups": ("/etc",), "limits": (), "cpus": ()},
    **{"nice": 0, "umask": 0, "no_new_privileges": False, "capabilities": 0xFF},
)
FOOTPRINT = manifest_of("a", {"digest": "", "size": 0, "stored_bytes": 0}).images[0].footprint


def completed(message):
    """With zeros for what CRIU's formats require and these tests do not care about."""
    for field in message.DESCRIPTOR.fields:
        if field.is_repeated or not (field.is_required or message.HasField(field.name)):
            continue
        if field.message_type:
            (inner := getattr(message, field.name)).SetInParent()
            completed(inner)
        else:
            setattr(message, field.name, getattr(message, field.name))
    return message


class Forgery:
    def __init__(self, tools, folder):
        self.tools, self.image = tools, Image(folder)
        self.image.criu.mkdir()
        self.footprint, self.waiting = FOOTPRINT.replace(user="nobody", imported=True), None
        self.caller()
        self.thread()
        self.shm(("file", {"mode": 0o4755, "uid": UID}))

    def caller(self, files_only=False, **fields):
        launch = Launch(job="j", size=1, detach=True, argv=("sh",), env={}, cwd="/")
        footprint = FOOTPRINT.replace(files_only=files_only)
        self.image.write(SavedJob(footprint=footprint, launch=launch, caller=CALLER.replace(**fields)))
        return self

    def write(self, name, kind, magic=0x54564319, **fields):
        data = completed(message_types(self.tools)[kind](**fields)).SerializeToString()
        (self.image.criu / name).write_bytes(struct.pack("=III", magic, 1, len(data)) + data)

    def thread(self, **fields):
        ids = dict.fromkeys(["uid", "euid", "suid", "fsuid"], UID) | {"cap_bnd": [0xFF, 0]}
        ids |= dict.fromkeys(["gid", "egid", "sgid", "fsgid"], GID)
        self.write("core-3.img", "core_entry", thread_core={"creds": ids | fields})

    def shm(self, *members):
        with tarfile.open(self.image.shm, "w") as archive:
            for name, fields in members:
                member = tarfile.TarInfo(name)
                for field, value in fields.items():
                    setattr(member, field, value)
                archive.addfile(member, io.BytesIO())

    def contained(self, **now):
        self.footprint = self.footprint.replace(container=True, user=f"container:{UID}")
        self.waiting = CALLER.replace(container=True, **now)
        return self.caller(container=True)

    def vet(self):
        vetting.vet(self.tools, self.image, self.footprint, self.waiting, "n1")


@pytest.fixture
def forgery(tools, tmp_path):
    return Forgery(tools, tmp_path)


def test_an_honest_image_passes_and_loses_the_other_clusters_cgroups(forgery):
    forgery.write("core-4.img", "core_entry", tc={"task_state": 2})
    forgery.write("ghost-file-1.img", "ghost_file_entry", mode=stat.S_IFREG | 0o755, uid=0)
    forgery.write("files.img", "file_entry", isk={"type": socket.SOCK_STREAM})
    forgery.vet()
    assert forgery.image.read().caller.cgroups == ()
    forgery.contained().vet()


def test_a_checkpoint_of_this_cluster_is_left_alone(forgery):
    forgery.footprint = FOOTPRINT
    forgery.thread(uid=0)
    forgery.vet()
    assert forgery.image.read().caller == CALLER


LINK = ("link", {"type": tarfile.SYMTYPE, "linkname": "/etc"})
CARRIED = '{"file": {"path": "/tmp/a", "size": 1, "use": "read"}, "gid": 0, "data": "/etc/passwd"}'
FILES = f'{{"needed": [], "carried": [{CARRIED}], "folders": [], "working": "", "part": ""}}'
FORGERIES = {
    "ran as uid 0": lambda f: f.caller(uid=0),
    "ran in group 0": lambda f: f.caller(groups=(0,)),
    "ran in a container": lambda f: f.caller(user_namespace=True),
    "thread has uid 0": lambda f: f.thread(suid=0),
    "thread has uid 1": lambda f: f.caller(files_only=True).thread(fsuid=1),
    "thread is in group 6": lambda f: f.thread(groups=[6]),
    "capabilities that": lambda f: f.thread(cap_prm=[0, 1]),
    "capabilities that its": lambda f: f.contained(capabilities=0x0F),
    "could gain privileges": lambda f: f.contained(no_new_privileges=True),
    "no credentials": lambda f: f.write("core-4.img", "core_entry", tc={"task_state": 1}),
    "'creds-3.img'": lambda f: f.write("creds-3.img", "creds_entry"),
    "'mountpoints-9.img'": lambda f: (f.image.criu / "mountpoints-9.img").touch(),
    "cannot be read": lambda f: f.write("core-4.img", "core_entry", magic=1, tc={"task_state": 2}),
    "cannot be read .Val": lambda f: (f.image.folder / "files.json").write_text(FILES),
    "a raw socket": lambda f: f.write("files.img", "file_entry", isk={"type": socket.SOCK_RAW}),
    "a packet socket": lambda f: f.write("files.img", "file_entry", psk={"id": 1}),
    "a device file": lambda f: f.write("ghost-file-1.img", "ghost_file_entry", mode=stat.S_IFBLK),
    "runs as another": lambda f: f.write("memfd.img", "memfd_inode_entry", mode=0o4755, uid=0),
    "runs as another user": lambda f: f.shm(("sh", {"mode": 0o2755, "gid": 0})),
    "would make a device": lambda f: f.shm(("disk", {"type": tarfile.BLKTYPE})),
    "'../etc'": lambda f: f.shm(("../etc", {})),
    "'link/passwd'": lambda f: f.shm(LINK, ("link/passwd", {})),
    "'/etc/passwd'": lambda f: f.shm(("hard", {"type": tarfile.LNKTYPE, "linkname": "/etc/passwd"})),
}


@pytest.mark.parametrize("words", FORGERIES)
def test_an_image_with_more_rights_than_its_owner_is_refused(forgery, words):
    FORGERIES[words](forgery)
    with pytest.raises(Refused, match=f"cannot run as .* on n1: .*{words}"):
        forgery.vet()


def test_the_manifest_gets_no_file_examined_with_other_rights_than_the_owners():
    footprint = FOOTPRINT.replace(user="nobody", imported=True, owner=Owner(uid=UID, gid=GID))
    vetting.demand_owner(footprint, "n1")
    with pytest.raises(Refused, match=f"the job ran as uid 0, and nobody is uid {UID}"):
        vetting.demand_owner(footprint.replace(owner=Owner(uid=0, gid=0)), "n1")
    with pytest.raises(Refused, match="there is no such user"):
        vetting.demand_owner(footprint.replace(user="no-such-user"), "n1")
