import os
import sys
import tempfile
from types import SimpleNamespace

import cloudpickle
import pytest

from ddpkit import actors


@pytest.fixture(scope="package")
def started(tmp_path_factory):
    """The one cluster of these tests. Closing it must leave no process and no file."""
    import psutil

    scratch, environment = tmp_path_factory.mktemp("scratch"), dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(scratch))
        client = actors.connect(3)
    with client:
        yield SimpleNamespace(client=client, environments=(environment, dict(os.environ)))
        assert list(scratch.iterdir())
        pids = client.run(os.getpid).values()
    assert not list(scratch.iterdir())
    assert not any(psutil.pid_exists(pid) for pid in pids)


@pytest.fixture
def client(started, request):
    # Workers cannot import test files, so their functions travel whole, as a notebook's do.
    sys.modules.setdefault(request.module.__name__, request.module)
    cloudpickle.register_pickle_by_value(request.module)
    started.client.wait_for_workers(3, timeout=120)
    return started.client
