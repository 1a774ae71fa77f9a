import signal
import sys

import pytest


def pytest_configure():
    # A shell starts a background job with SIGINT ignored. The scripts of the tests would inherit
    # that, and never raise KeyboardInterrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_process_group_outlives_a_test():
    """A sharded run leaves its process group, which later tests' eager models would use."""
    yield
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()
