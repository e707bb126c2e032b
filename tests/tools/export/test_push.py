"""Uploads through the real client to a stand-in for the Hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.shipping import command, refusal

TOKEN = "hf_standintoken"


class Hub(BaseHTTPRequestHandler):
    """Large files go through Git LFS, as weights do."""

    def do_GET(self):
        if self.server.private is None:
            return self.reply({"error": "Repository not found"}, 401)
        files = [{"rfilename": name} for name in self.server.files]
        return self.reply({"id": "me/sorter", "private": self.server.private, "siblings": files})

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path.endswith("/repos/create") and not hub.may_create:
            return self.reply({"error": "You don't have the rights to create a model"}, 403)
        if self.path.endswith("/repos/create"):
            exists, asked = hub.private is not None, json.loads(body)
            hub.private = hub.private if exists else bool(asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/me/sorter"}, 409 if exists else 200)
        if "/preupload/" in self.path:
            modes = {each["path"]: "lfs" if each["size"] > 10**5 else "regular" for each in json.loads(body)["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.reply({"files": files})
        if self.path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}} for each in objects]
            return self.reply({"transfer": "basic", "objects": uploads})
        for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else []:
            value = line["value"]
            if line["key"] == "deletedFile":
                del hub.files[value["path"]]
            elif line["key"] != "header":
                hub.files[value["path"]] = (
                    hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        return self.reply({"commitUrl": f"{hub.url}/me/sorter/commit/1", "commitOid": "1"})

    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.files, server.blobs = f"http://127.0.0.1:{server.server_port}", None, {}, {}
        server.may_create = True
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def pushing(run, out, *options):
    return "export", run.folder, "--out", out, "--no-check", "--push", "me/sorter", *options


def test_an_upload_is_private_whole_and_free_of_the_token(sorter, hub):
    result = command(*pushing(sorter, "out"))
    assert hub.private is True
    assert hub.files == {
        file.name: file.read_bytes()
        for file in Path("out").iterdir()
        if file.name not in ("ft-export.json", "prompts.npz")
    }
    assert {"README.md", "model.safetensors"} <= set(hub.files) and hub.blobs
    assert f"{hub.url}/me/sorter" in result.stdout
    assert TOKEN.encode() not in b"".join([result.output.encode(), *hub.files.values()])
    assert "already has README.md" in refusal(*pushing(sorter, "again"))


def test_a_public_repository_gets_it_only_when_that_is_asked_for(sorter, hub):
    hub.private, hub.files = False, {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"mine"}
    assert "is public" in refusal(*pushing(sorter, "out", "--overwrite"))
    assert len(hub.files) == 2
    command(*pushing(sorter, "out", "--public", "--overwrite"))
    assert [name for name in hub.files if name.startswith(("model", "notes"))] == ["notes.txt", "model.safetensors"]


def test_a_refused_upload_keeps_the_export(sorter, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    message = refusal(*pushing(sorter, "out"))
    assert "hf auth login" in message and "hf_another" not in message
    assert Path("out/model.safetensors").exists()
    assert "not a repository's name" in refusal("export", sorter.folder, "--push", "a/b/c")


def test_a_token_for_one_existing_repository_uploads(sorter, hub):
    hub.may_create, hub.private = False, True
    command(*pushing(sorter, "out"))
    assert hub.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()
