"""`pyarray estimate` with a name. The Hub is a server of the test's own, on a loopback port."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.processes import pyarray

from pyarray._sizing import model_folder

pytestmark = pytest.mark.once

REFUSALS = {
    "gated": (403, "GatedRepo"),
    "missing": (404, "RepoNotFound"),
    "limited": (429, ""),
    "no_config": (404, "EntryNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(body := self.answer())
        self.server.sent += len(body)

    def answer(self):
        parts = self.path.partition("?")[0].split("/")
        is_listing = parts[1] == "api"
        name, file = parts[4 if is_listing else 2], parts[-1]
        path, body = self.server.folder / file, b""
        if is_listing and name != "limited_later":
            files = [each.name for each in self.server.folder.iterdir()]
            files = ["config.json", "weights.npz"] if name == "other" else files
            rows = [{"rfilename": each} for each in files]
            body = json.dumps({"id": name, "siblings": rows}).encode()
            self.send_response(200)
        elif is_listing:
            self.send_response(429)
        elif name in REFUSALS or not path.exists():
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
        server.folder, server.sent = (
            shutil.copytree(language_model / "model", tmp_path / "model"),
            0,
        )
        stale = {"weight_map": {"lm_head.weight": "model-00001-of-00005.safetensors"}}
        (server.folder / "model.safetensors.index.json").write_text(json.dumps(stale))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield server
        server.shutdown()
        thread.join()


def test_a_name_is_sized_from_headers_as_its_folder_is_though_its_index_is_stale(hub, tmp_path):
    by_name, by_folder = (
        json.loads(pyarray("estimate", model, "--json", "--prompt-tokens", 100).stdout)
        for model in ("someone/tiny", hub.folder)
    )
    assert by_name == by_folder and hub.sent < by_name["weights_bytes"] / 5
    assert not list(tmp_path.glob("cache/**/config.json"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "is gated"),
        ("missing", "has no such model"),
        ("other", "`pyarray run`"),
        ("no_config", "`pyarray run`"),
        ("limited", "rate limit"),
        ("limited_later", "rate limit"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, name, cause):
    result = pyarray("estimate", f"someone/{name}")
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def numbered(*numbers, of):
    return [f"model-{number:05}-of-{of:05}.safetensors" for number in numbers]


@pytest.mark.parametrize(
    ("present", "indexed", "is_whole"),
    [
        (["model.safetensors"], None, True),
        (["model.safetensors"], numbered(1, 2, of=2), True),
        (numbered(1, 2, of=2), numbered(1, 2, 3, of=3), True),
        (numbered(1, 2, of=2), "not a map", True),
        (numbered(1, 2, of=2), [*numbered(1, 2, of=2), "vision.safetensors"], True),
        (numbered(1, of=2), numbered(1, 2, 3, of=3), False),
        (numbered(2, of=2), None, False),
        (numbered(0, 1, of=2), numbered(0, 1, 2, of=2), False),
        ([], None, False),
    ],
)
def test_a_cached_model_is_used_if_its_download_has_ended(tmp_path, present, indexed, is_whole):
    for name in present:
        (tmp_path / name).touch()
    if indexed:
        places = dict(enumerate(indexed)) if isinstance(indexed, list) else indexed
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert model_folder._is_whole(tmp_path) == is_whole


def test_no_network_gets_one_line(hub):
    hub.shutdown()
    hub.server_close()
    result = pyarray("estimate", "someone/tiny")
    assert result.returncode == 2 and "Cannot reach" in result.stderr
