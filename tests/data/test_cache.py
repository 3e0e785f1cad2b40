import errno
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddpkit import UsageError
from ddpkit.data import cache
from ddpkit.data.documents import Source


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    (tmp_path / "data").mkdir()
    for name, text in {"a.txt": "one", "b.txt": "two", "c.txt": ""}.items():
        (tmp_path / "data" / name).write_text(text)
    return tmp_path / "data"


def write(file, documents):
    file.write("+".join("".join(document) for document in documents).encode())
    return "the result"


def fetch(data, key="key", write=write, **options):
    entry = cache.cached(Source.find(data, **options), key, write)
    assert entry.result == "the result"
    assert entry.sha256 == hashlib.sha256(entry.mapping).hexdigest()
    return entry.mapping[:].decode()


def cache_files(data, pattern="*"):
    return set((data.parent / "cache/tokens").glob(pattern))


def test_a_second_run_reads_nothing_and_gets_the_same_report(data):
    first = cache.cached(Source.find(data), "key", write)
    assert fetch(data, write=None) == "one+two"
    assert cache.cached(Source.find(data), "key", None).report == first.report
    assert first.report == f"Read 2 documents from {data}, in 2 files. Left out c.txt (empty)."


def test_an_edit_replaces_the_old_files_of_every_key(data):
    mapped = cache.cached(Source.find(data), "old vocabulary", write).mapping
    before, old = (data / "a.txt").stat(), cache_files(data)
    (data / "a.txt").write_text("eno")
    os.utime(data / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
    assert fetch(data, "new vocabulary") == "eno+two"
    assert len(cache_files(data) - old) == len(cache_files(data)) == 2
    assert fetch(data, "old vocabulary") == "eno+two"
    assert mapped[:] == b"one+two"


def test_each_way_to_read_a_source_has_its_own_entry(data):
    (data / "d.csv").write_text("text\nthree")
    for writer in (write, None):
        assert fetch(data, write=writer) == "one+two+three"
        assert fetch(data, write=writer, format_version=2) == "one+two+text\nthree"
        assert fetch(data, write=writer, exclude=Source.find(data / "b.txt")) == "one+three"


DAMAGE = {
    "cut short": lambda content: content[:3],
    "emptied": lambda content: b"",
    "same size": lambda content: content.replace(b"one", b"eno").replace(b"the r", b"our r"),
}


@pytest.mark.parametrize("suffix", ["tokens", "json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_replaced(data, suffix, damage):
    fetch(data)
    [path] = cache_files(data, f"*.{suffix}")
    intact = path.read_bytes()
    path.write_bytes(DAMAGE[damage](intact))
    assert path.read_bytes() != intact
    assert fetch(data) == "one+two"
    assert path.read_bytes() == intact


def test_only_our_own_long_unused_files_are_removed(data):
    fetch(data, "unused")
    fetch(data, "used")
    own = data.parent / "cache/tokens/notes.txt"
    own.write_text("not ddpkit's")
    for path in cache_files(data):
        os.utime(path, (0, 0))
    fetch(data, "used", write=None)
    fetch(data / "a.txt")
    assert len(cache_files(data, "*.tokens")) == 2
    assert fetch(data, "used", write=None) == "one+two"
    assert own.exists()


def test_a_full_disk_is_named_and_leaves_nothing(data):
    def fail(file, documents):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UsageError, match=r"No space.*DDPKIT_CACHE"):
        fetch(data, write=fail)
    assert not cache_files(data)


def test_a_cache_that_cannot_be_made_is_done_without(data, monkeypatch):
    monkeypatch.setenv("DDPKIT_CACHE", str(data / "a.txt"))
    assert fetch(data) == "one+two"


def test_the_lock_of_a_killed_process_is_taken_over_without_flock(data, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def write_and_note_files(file, documents):
        left_behind.extend(cache_files(data))
        return write(file, documents)

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(cache, "STALE_LOCK_SECONDS", 0.1)
    left_behind = []
    fetch(data, write=write_and_note_files)
    assert sorted(path.suffix for path in left_behind) == [".lock", ".partial"]
    for path in cache_files(data):
        path.unlink()
    for path in left_behind:
        path.write_text("4242\nanother-node\n")
    assert fetch(data) == "one+two"
    assert sorted(path.suffix for path in cache_files(data)) == [".json", ".tokens"]


def test_a_slow_writer_keeps_its_lock_and_the_others_use_its_work(data, monkeypatch):
    def slow(file, documents):
        started.set()
        time.sleep(2.5 * cache.STALE_LOCK_SECONDS)
        return write(file, documents)

    monkeypatch.setattr(cache, "STALE_LOCK_SECONDS", 1.0)
    started = threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(fetch, data, write=slow)
        assert started.wait(60)
        assert fetch(data, write=None) == first.result() == "one+two"
