"""`pytest --one-in N` runs a fixed sample of the tests, for the stages of CI that repeat them."""

import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="run about one test in N, and any lesson"
    )


def pytest_collection_modifyitems(config, items):
    """A test's id alone decides, so a new test does not change which others are in the sample."""
    sample, left_out = [], []
    for item in items:
        is_cell = not isinstance(item, pytest.Function)  # a cell needs the cells before it
        chosen = zlib.crc32(item.nodeid.encode()) % config.option.one_in == 0
        (sample if is_cell or chosen else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = sample
