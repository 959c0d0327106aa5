"""A container of a Kubernetes pod, as its node's container runtime knows it."""

from pydantic import Field

from ranksnap.model.record import Record

POD, CONTAINER = "pod:", "container:"
"""How an owner's name begins: before a verified pod's namespace, and before any other container's uid."""


class PodUse(Record):
    """What a saved job needs of its next pod."""

    namespace: str
    image: str
    """The digest of the image's configuration, which covers its layers, and is the same on every node."""
    image_name: str = ""
    volumes: tuple[str, ...] = ()
    """Where those of its emptyDirs that travel are mounted."""
    bytes: int = 0
    """Of the container's own files."""


class Pod(Record):
    namespace: str
    name: str
    uid: str
    container: str
    image: str
    image_name: str = ""
    entrypoint: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    """The image's CMD, which a pod's `args` replace."""
    volumes: dict[str, str] = Field(default_factory=dict)
    """Where it can write to folders that end with the pod, and where those are on the node."""
    container_id: str = ""
    """The runtime's. A container that is restarted in its pod gets a new one."""

    @property
    def user(self) -> str:
        return user_of(self.namespace)


def user_of(namespace: str) -> str:
    return POD + namespace


def job_prefix(user: str) -> str:
    """What the names of a namespace's jobs begin with."""
    return f"{user.removeprefix(POD)}."


def inherits(user: str, owner: str, job: str) -> bool:
    """Whether `user` may have what `owner` has, or has left, under the name `job`.

    Before nodes verified pods, a pod's job belonged to `container:UID`, and only its name told its namespace.
    """
    if user.startswith(POD) and owner.startswith(CONTAINER):
        return job.startswith(job_prefix(user))
    return user == owner
