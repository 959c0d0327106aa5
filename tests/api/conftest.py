from tests.api.service import service

__all__ = ["service"]
