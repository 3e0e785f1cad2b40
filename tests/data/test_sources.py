import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ddpkit import UsageError
from ddpkit.data import sources

PLAY = b"To be, or not to be.\n" * 100


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        status, body = self.server.reply
        self.send_response(status)
        self.send_header("Content-Length", str(len(PLAY)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = 0, (200, PLAY)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(sources, "SHAKESPEARE_URL", f"http://127.0.0.1:{server.server_port}/t")
        monkeypatch.setattr(sources, "SHAKESPEARE_SHA256", hashlib.sha256(PLAY).hexdigest())
        monkeypatch.setenv("DDPKIT_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_shakespeare_is_downloaded_once(server):
    assert sources.load_text("shakespeare") == sources.load_text("shakespeare") == PLAY.decode()
    assert server.requests == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [((404, PLAY), "status 404"), ((200, PLAY[:500]), "cut off"), ((200, PLAY.upper()), "SHA-256")],
    ids=["failed", "cut off", "wrong"],
)
def test_a_bad_download_is_named_and_not_kept(server, tmp_path, reply, cause):
    server.reply = reply
    with pytest.raises(UsageError, match=f"{cause}.*--data FILE"):
        sources.load_text("shakespeare")
    assert not list(tmp_path.iterdir())
    server.reply = (200, PLAY)
    assert sources.load_text("shakespeare") == PLAY.decode()


def test_a_server_that_hangs_up_is_no_connection(server, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda _: None)
    with pytest.raises(UsageError, match="no connection"):
        sources.load_text("shakespeare")


def test_a_damaged_cache_is_downloaded_again(server):
    sources.fetch_shakespeare().write_bytes(PLAY[:10])
    assert sources.load_text("shakespeare") == PLAY.decode()
    assert server.requests == 2


def test_python_docs_leak_no_long_passage_into_validation():
    text = sources.load_text()
    train, validation = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    passages = [validation[i : i + 200] for i in range(0, len(validation) - 200, 200)]
    assert len(text) > 300_000
    assert sum(passage in train for passage in passages) <= len(passages) // 100
