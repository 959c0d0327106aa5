"""The variables that a GPU job needs in order to be saved."""


def job_environment() -> dict[str, str]:
    """Defaults only: a user's own value wins."""
    return {
        # torch.distributed's libuv store opens an io_uring, which CRIU cannot dump, in a job
        # that is allowed one.
        "USE_LIBUV": "0",
    }
