"""Words for a user, for an `OSError` that nothing closer to it has explained."""

import errno
import os

_ROOM = "Free some room on that file system."
_RIGHTS = "Run the agent as root, with all capabilities and no security profile, and where root may write."
_REMEDIES = {
    errno.EROFS: "Make that file system writable for the agent.",
    errno.ENOSPC: _ROOM,
    errno.EDQUOT: _ROOM,
    errno.EACCES: _RIGHTS,
    errno.EPERM: _RIGHTS,
    errno.EMFILE: "Raise the agent's limit on open files.",
    errno.ENFILE: "Raise the node's limit on open files, fs.file-max.",
    errno.ENOMEM: "Free some memory on the node.",
    errno.EAGAIN: "Raise the agent's limit on processes, or try again.",
    errno.EIO: "Check the node's disks.",
}


def explained(error: Exception, who: str) -> str:
    """`who` met it, as in "the agent on n1". Any other kind of error keeps its own words."""
    if not (isinstance(error, OSError) and error.errno):
        return str(error) or repr(error)
    named = isinstance(error.filename, str | bytes | os.PathLike)
    what = f"cannot use {os.fsdecode(error.filename)}" if named else "failed in a system call"
    remedy = _REMEDIES.get(error.errno, "Run `ranksnap doctor` on the node.")
    text = f"{who} {what}: {error.strerror}. {remedy}{'' if named else ' Its log says which call.'}"
    return text.encode(errors="backslashreplace").decode()
