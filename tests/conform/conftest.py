from tests.streams.conftest import shared_target, target

__all__ = ["shared_target", "target"]
