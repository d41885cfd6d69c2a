"""A stand-in for the Hub on the loopback address, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Mirror(ThreadingHTTPServer):
    """It says that a file is absent with a plain 404. Without `lists`, it has no API either."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.commits, self.lists, self.requests = f"http://127.0.0.1:{self.server_port}", {}, True, []

    def push(self, name, folder):
        """Makes the files of `folder` the newest commit of `name`, and gives its hash."""
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[name, "main"] = self.commits[name, commit] = commit, files
        return commit

    def answer(self, path):
        """The headers and body for a path; a KeyError if there are none."""
        if asked := re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path):
            commit, files = self.commits[asked[1], asked[2]]
            return {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[asked[3]]).hexdigest()}, files[asked[3]]
        asked = re.fullmatch(r"/api/\w+/(\w+/\w+)(?:/(revision|tree)/(\w+))?", path)
        if not (asked and self.lists):
            raise KeyError(path)
        commit, files = self.commits[asked[1], asked[3] or "main"]
        tree = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        info = {"id": asked[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return {}, json.dumps(tree if asked[2] == "tree" else info).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        try:
            status, (headers, body) = 200, self.server.answer(self.path.partition("?")[0])
        except KeyError:
            status, headers, body = 404, {}, b"Not Found"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Points the client at a new mirror and an empty cache."""
    from huggingface_hub import constants, hf_api

    with Mirror() as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": mirror.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": mirror.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", mirror.url)
        try:
            yield mirror
        finally:
            mirror.shutdown()
