"""How nbval runs the lessons: each in one kernel, with failures that say what happened."""

import functools
import os
import time
from queue import Empty

import nbval.kernel
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

# A deprecated call is an error when it is in a cell or in ddpkit, but not in a dependency.
STRICT_WARNINGS = """
for _category in (DeprecationWarning, FutureWarning):
    __import__("warnings").filterwarnings("error", category=_category, module="__main__|ddpkit")
"""


class KernelDied(Exception):
    pass


class WatchedKernel(nbval.kernel.RunningKernel):
    """nbval's own discards the kernel's stderr, and waits half an hour for one that has crashed."""

    def __init__(self, kernel_name, cwd=None, startup_timeout=60):
        # The kernel inherits stderr, so pytest shows it with the cell that fails.
        self.km, self.kc = nbval.kernel.start_new_kernel(startup_timeout, kernel_name, cwd=cwd)
        self._ensure_iopub_up()
        self.kc.execute_interactive(STRICT_WARNINGS, silent=True, timeout=startup_timeout)

    def await_reply(self, msg_id, timeout=None):
        started = time.monotonic()
        while self.is_alive():
            try:
                return super().await_reply(msg_id, timeout=1)
            except Empty:
                if timeout is not None and time.monotonic() - started > timeout:
                    raise
        raise KernelDied


nbval.plugin.RunningKernel = WatchedKernel


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keep a lesson's cells on one worker, even if `--dist loadscope` was forgotten."""
    from xdist.scheduler import LoadScopeScheduling

    return LoadScopeScheduling(config, log)


def pytest_collectstart(collector):
    if isinstance(collector, IPyNbFile):
        collector.skip_compare += ("text/html",)  # a picture's pixels; its alt text is compared


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not isinstance(item, IPyNbCell):
        return (yield)
    item.output_timeout = 60  # nbval's 5 seconds are too few on a busy machine
    try:
        return (yield)
    except KernelDied:
        item.parent.died_in = item.name
        item.raise_cell_error("The kernel died. Anything that it wrote to stderr is shown below.")


@functools.cache
def why_no_gpt2():
    """Why the published model cannot be had, or None if it can."""
    from ddpkit.errors import UsageError
    from ddpkit.models.pretrained import fetch

    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            fetch("distilbert/distilgpt2", file)
    except UsageError as error:
        return str(error)


def pytest_collection_modifyitems(items):
    """Without a network, skip the lesson that needs one. In CI it runs, and fails."""
    if os.environ.get("CI") == "true":
        return
    for item in items:
        if item.path.name == "17_finetune_gpt2.ipynb" and (reason := why_no_gpt2()):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_runtest_setup(item):
    if died_in := getattr(item.parent, "died_in", None):
        pytest.skip(f"the kernel died in {died_in}")
