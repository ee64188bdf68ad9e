import platform
import sys
from importlib.util import find_spec

import pytest
from filelock import FileLock

from support import triton


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    is_supported = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if not (is_supported and sys.version_info < (3, 13) and find_spec("tritonclient")):
        pytest.skip("needs Linux, tritonclient, and a Python that has numpy 1")
    folder = request.config.cache.mkdir(f"triton-{sys.implementation.cache_tag}")
    with FileLock(folder / "lock"):
        root = triton.installed_in(folder)
    running = triton.Server(root, tmp_path_factory.mktemp("triton"))
    yield running
    running.stop()
