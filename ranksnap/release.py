"""The release that this process runs. It is read at import, since an upgrade replaces the files under it."""

from importlib.metadata import version

from ranksnap.model.release import OLDEST_PROTOCOL, PROTOCOL, Release

RUNNING = Release(version=version("ranksnap"), protocol=PROTOCOL, oldest_protocol=OLDEST_PROTOCOL)
