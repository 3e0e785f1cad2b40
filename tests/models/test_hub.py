"""The real huggingface_hub, against a small imitation of the hub on loopback."""

import hashlib
import http.server
import json
import re
import sys
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest

from ddpkit import UsageError
from ddpkit.models import hub, pretrained
from ddpkit.training import load_pretrained

huggingface_hub = pytest.importorskip("huggingface_hub", reason="needs the gpt2 extra")
constants = pytest.importorskip("huggingface_hub.constants")

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(urlsplit(self.path).path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """One repository. `failures` maps a part of a URL to the status and headers that it gets."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches = {OLD: files}, {"main": OLD, "v1": OLD}
        self.failures, self.requests = {}, []

    def answer(self, path):
        self.requests.append(path)
        for part, (status, headers) in self.failures.items():
            if part in path:
                return status, headers, b""
        if not (found := re.fullmatch(rf".*/{NAME}(?:/(\w+)/(\w+)/?(.*))?", path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, file = found.groups()
        commit = self.branches.get(revision or "main", revision)
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "resolve":
            if file not in files:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": hashes[file]}, files[file]
        tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": hashes[f]} for f in files]
        return 200, {}, json.dumps(tree if kind == "tree" else {"id": NAME, "sha": commit}).encode()


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    (folder / "tokenizer_config.json").write_text('{"eos_token": "#"}')
    with Hub({file.name: file.read_bytes() for file in folder.iterdir()}) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        as_a_new_process()
        yield server
        server.shutdown()
    as_a_new_process()


def as_a_new_process():
    hub._resolve.cache_clear()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    as_a_new_process()


def test_all_files_come_from_one_commit_while_the_branch_moves(server, folder):
    config = pretrained.read_config(NAME)
    server.commits[NEW] = dict.fromkeys(server.commits[OLD], b"newer")
    server.branches["main"] = NEW
    tokens = load_pretrained(folder).params["tokens"]
    np.testing.assert_array_equal(pretrained.read_params(NAME, config)["tokens"], tokens)
    assert hub.pin(NAME) == f"{NAME}@{OLD}"

    as_a_new_process()
    assert hub.pin(NAME) == f"{NAME}@{NEW}"
    assert hub.fetch(NAME, "tokenizer.json").read_bytes() == b"newer"
    for revision in ("v1", OLD):
        assert hub.pin(f"{NAME}@{revision}") == f"{NAME}@{OLD}"
        model = load_pretrained(f"{NAME}@{revision}")
        np.testing.assert_array_equal(model.params["tokens"], tokens)
    assert hub.pin(str(folder)) == str(folder)
    with pytest.raises(hub.Unavailable, match="Revision Not Found"):
        load_pretrained(f"{NAME}@v2")


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize("failing", ["tokenizer_config.json", "/tree/"])
def test_a_failed_download_is_not_a_missing_file(server, failing, status):
    huggingface_hub.hf_hub_download(NAME, "config.json")  # The cache is partly filled.
    server.failures[failing] = status, {}
    with pytest.raises(hub.Unavailable, match=str(status)):
        load_pretrained(NAME)
    server.failures.clear()
    assert load_pretrained(NAME).tokenizer.end_token == "#"


def test_a_file_that_the_commit_lacks_is_missing(server):
    del server.commits[OLD]["model.safetensors"]
    assert hub.fetch_if_there(NAME, "chat_template.jinja") is None
    with pytest.raises(UsageError, match=r"has no model\.safetensors in its files"):
        load_pretrained(NAME)


def test_the_hubs_advice_on_a_gated_model_is_passed_on(server):
    advice = "Access to this model is restricted. Ask for access on its page, and log in."
    server.failures["/resolve/"] = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": advice}
    with pytest.raises(hub.Unavailable, match=advice):
        load_pretrained(NAME)


@pytest.mark.parametrize("trouble", ["offline", "outage"])
def test_a_model_that_has_loaded_once_needs_no_hub(server, trouble, monkeypatch):
    first = load_pretrained(NAME)
    server.failures["/"] = 503, {}
    go_offline(monkeypatch) if trouble == "offline" else as_a_new_process()
    again = load_pretrained(NAME)
    assert (again.config, again.tokenizer.end_token) == (first.config, "#")


def test_offline_mode_does_not_mistake_an_unfinished_download_for_a_missing_file(
    server, monkeypatch
):
    for file in ("tokenizer.json", "model.safetensors"):
        hub.fetch(NAME, file)
    go_offline(monkeypatch)
    with pytest.raises(hub.Unavailable, match=r"tokenizer_config\.json.*offline mode"):
        load_pretrained(NAME)


def test_offline_mode_reads_a_cache_that_another_program_filled(server, monkeypatch):
    for file in server.commits[OLD]:
        huggingface_hub.hf_hub_download(NAME, file)
    go_offline(monkeypatch)
    server.requests.clear()
    assert load_pretrained(NAME).tokenizer.end_token == "#"
    assert not server.requests


def test_the_configuration_alone_downloads_no_weights(server):
    assert pretrained.read_config(NAME).width == 8
    assert {path.split("/")[-1] for path in server.requests if "/resolve/" in path} == {
        "config.json"
    }


def test_extra_chat_templates_are_found_on_the_hub_and_in_a_folder(server, folder):
    assert hub.extra_chat_templates(str(folder)) == {}
    (folder / hub.CHAT_TEMPLATES).mkdir()
    for file in ("tool_use.jinja", "notes.txt"):
        server.commits[OLD][f"{hub.CHAT_TEMPLATES}/{file}"] = b"{{ tools }}"
        (folder / hub.CHAT_TEMPLATES / file).write_text("{{ tools }}")
    for name in (NAME, str(folder)):
        assert hub.extra_chat_templates(name) == {"tool_use": "{{ tools }}"}


def test_no_network_and_no_extra_are_explained(server, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.resolve_revision", unreachable)
    with pytest.raises(hub.Unavailable, match="no route"):
        load_pretrained(NAME)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match=r"\.\[gpt2\]"):
        load_pretrained(NAME)
