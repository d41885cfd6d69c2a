"""`easydel push` with the real client, against a stand-in for the Hub's upload API on the loopback address."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_url

from easydel.trainers import export, push, train
from easydel.trainers.cli.commands import push as main
from tests.trainers.test_ownership import contents, settings


class Hub(ThreadingHTTPServer):
    """It has one user and one repository, and takes weights through Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.private, self.files, self.blobs = f"http://127.0.0.1:{self.server_port}", None, {}, {}

    def answer(self, path, body):
        match path.strip("/").split("/"):
            case ["api", "repos", "create"]:
                asked, exists = json.loads(body), self.private is not None
                self.private = (
                    self.private if exists else asked.get("visibility") == "private" or asked.get("private", False)
                )
                return 409 if exists else 200, {"url": f"{self.url}/me/model"}
            case ["api", "validate-yaml"]:
                return 200, {"errors": [], "warnings": []}
            case ["api", "models", "me", "model"]:
                siblings = [{"rfilename": name} for name in self.files]
                return 200, {"id": "me/model", "private": self.private, "siblings": siblings}
            case ["me", "model", "resolve", _, name]:
                return 200, self.files[name]
            case [*_, "tree", "main"]:
                return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.files]
            case [*_, "preupload", "main"]:
                modes = {
                    one["path"]: "lfs" if one["path"].endswith("tensors") else "regular"
                    for one in json.loads(body)["files"]
                }
                return 200, {
                    "files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
                }
            case [*_, "objects", "batch"]:
                objects = json.loads(body)["objects"]
                links = [one | {"actions": {"upload": {"href": f"{self.url}/blobs/{one['oid']}"}}} for one in objects]
                return 200, {"transfer": "basic", "objects": links}
            case ["blobs", oid]:
                self.blobs[oid] = body
                return 200, {}
            case [*_, "commit", "main"]:
                for key, value in (line.values() for line in map(json.loads, body.splitlines())):
                    if key == "deletedFile":
                        del self.files[value["path"]]
                    elif key != "header":
                        self.files[value["path"]] = (
                            base64.b64decode(value["content"]) if key == "file" else self.blobs[value["oid"]]
                        )
                return 200, {"commitUrl": f"{self.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 404, {"error": path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.path.partition("?")[0]
        allowed = self.headers["Authorization"] == "Bearer hf_right" or self.command == "PUT"
        status, answer = self.server.answer(path, body) if allowed else (401, {"error": "Invalid credentials"})
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        changed = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
        changed["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (changed | {"HF_TOKEN_PATH": str(tmp_path / "no token")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        assert hf_hub_url("me/model", "README.md").startswith(server.url)
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory, llama):
    folder = train(settings(tmp_path_factory.mktemp("pushed"), llama)).folder
    (folder / "export/notes.txt").write_text("private")
    return folder


def test_a_run_gives_its_export_and_nothing_else(hub, run):
    hub.files = {"LICENSE": b"stays", "model-00001-of-00002.safetensors": b"stale", "chat_template.jinja": b"stale"}
    assert push(run, "model") == f"{hub.url}/me/model" and hub.private
    ours = {name: data for name, data in contents(run / "export").items() if name[0] != "." and name != "notes.txt"}
    assert hub.files == ours | {"LICENSE": b"stays"} and {"README.md", "model.safetensors"} < ours.keys()


def test_a_card_that_was_edited_on_the_hub_stays(hub, run, tmp_path):
    export(run, tmp_path, dtype="bf16")
    push(tmp_path, "me/model")
    push(run, "me/model")
    assert hub.files["README.md"] == (run / "export/README.md").read_bytes()
    hub.files["README.md"] = edited = hub.files["README.md"].replace(b"A trained model", b"My model")
    push(tmp_path, "me/model")
    assert hub.files["README.md"] == edited and hub.files["config.json"] == (tmp_path / "config.json").read_bytes()


def test_only_a_model_is_sent_from_a_folder_of_the_users(hub, run, tmp_path):
    for name in "demo.gguf", "rows.jsonl", "config.json":
        (tmp_path / name).write_text(name)
    with pytest.raises(FileNotFoundError, match="holds no model"):
        push(tmp_path, "me/model")
    assert main([str(tmp_path / "demo.gguf"), "me/model"]) is None and hub.files == {"demo.gguf": b"demo.gguf"}
    shutil.copy(run / "export/model.safetensors", tmp_path)
    push(tmp_path, "me/model")
    assert hub.files.keys() == {"demo.gguf", "config.json", "model.safetensors"}


def test_nothing_becomes_public_unasked(hub, run):
    push(run / "export", "me/model", public=True)
    assert hub.private is False and hub.files
    hub.files = {}
    with pytest.raises(PermissionError, match="Add --public"):
        push(run, "me/model")
    assert not hub.files


def test_refusals(hub, run, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="holds no model"):
        push(tmp_path, "me/model")
    with pytest.raises(ValueError, match="Repo id"):
        push(run, "a/b/c")
    with pytest.raises(OSError, match="Invalid credentials"):
        push(run, "me/model", token="hf_wrong")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(PermissionError, match="hf auth login"):
        push(run, "me/model")
    assert hub.private is None
