from tests.training.conftest import workspace

__all__ = ["workspace"]
