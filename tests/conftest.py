import sys

import pytest


@pytest.fixture(autouse=True)
def no_process_group_outlives_a_test():
    """A sharded run keeps its group, and the eager references would then use it."""
    yield
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()
