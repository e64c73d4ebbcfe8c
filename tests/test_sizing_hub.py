"""`pyarray estimate` with a name. The Hub is a server of the test's own, on a loopback port."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import pyarray

pytestmark = pytest.mark.once

REFUSALS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(body := self.answer())
        self.server.sent += len(body)

    def answer(self):
        parts = self.path.split("/")
        name, file = parts[2], parts[-1]
        path, body = self.server.folder / file, b""
        if name in REFUSALS or not path.exists() or (name == "pickled" and "safetensors" in file):
            status, error = REFUSALS.get(name, (404, "EntryNotFound"))
            self.send_response(status)
            self.send_header("X-Error-Code", error)
        else:
            body = path.read_bytes()
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                body = body[int(part[1]) : int(part[2]) + 1]
            self.send_response(206 if part else 200)
            self.send_header("ETag", hashlib.sha1(path.read_bytes()).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(language_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent = language_model / "model", 0
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield server
        server.shutdown()
        thread.join()


def test_a_name_is_sized_from_headers_as_its_folder_is(hub, tmp_path):
    by_name, by_folder = (
        json.loads(pyarray("estimate", model, "--json", "--prompt-tokens", 100).stdout)
        for model in ("someone/tiny", hub.folder)
    )
    assert by_name == by_folder and hub.sent < by_name["weights_bytes"] / 5
    assert not list(tmp_path.rglob("config.json"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gated", "is gated"), ("missing", "has no such model"), ("pickled", "in safetensors")],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, name, cause):
    result = pyarray("estimate", f"someone/{name}")
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def test_no_network_gets_one_line(hub):
    hub.shutdown()
    hub.server_close()
    result = pyarray("estimate", "someone/tiny")
    assert result.returncode == 2 and "Cannot reach" in result.stderr
