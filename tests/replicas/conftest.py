from tests.node.conftest import new_job

__all__ = ["new_job"]
