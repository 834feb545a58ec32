"""A stand-in for the Hugging Face Hub on loopback, with the few endpoints that an upload uses."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub


@dataclass
class Hub:
    repositories: list = field(default_factory=list)
    branches: list = field(default_factory=list)
    commits: list = field(default_factory=list)
    """Each with its `repository`, `revision`, `message` and `files`."""
    requests: list = field(default_factory=list)
    is_public: bool = False
    tokens: set = field(default_factory=set)
    refuses: str | None = None
    """Paths with this in them get a 403."""
    files: dict = field(default_factory=dict)
    """What the repository holds."""
    failures: list = field(default_factory=list)
    """Each is a piece of a path, a status and headers, for the next such request. Status None: done, but no answer."""
    is_open: threading.Event = field(default_factory=threading.Event)
    """Commits wait for it."""
    has_a_commit_waiting: threading.Event = field(default_factory=threading.Event)

    def answer(self, url, path, body):
        if path == "/api/repos/create":
            self.repositories.append(asked := json.loads(body))
            return {"url": f"{url}/{asked['organization'] or 'me'}/{asked['name']}"}
        if path == "/api/validate-yaml":
            return {}
        repository, action, revision = re.fullmatch(r"/api/models/(.+)/(preupload|commit|branch)/(.+)", path).groups()
        if action == "branch":
            self.branches.append(revision)
            return {}
        if action == "preupload":
            files = json.loads(body)["files"]
            return {"files": [{"path": it["path"], "uploadMode": "regular", "shouldIgnore": False} for it in files]}
        self.has_a_commit_waiting.set()
        assert self.is_open.wait(20)
        header, *files = (json.loads(line)["value"] for line in body.splitlines())
        contents = {it["path"]: base64.b64decode(it["content"]) for it in files if "content" in it}
        for deleted in (it["path"] for it in files if "content" not in it):
            del self.files[deleted]
        self.files |= contents
        self.commits.append(
            {"repository": repository, "revision": revision, "message": header["summary"], "files": contents}
        )
        return {"commitUrl": f"{url}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}


@contextmanager
def serving(monkeypatch):
    hub = Hub()
    hub.is_open.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            hub.requests.append(self.path)
            hub.tokens.add(self.headers.get("Authorization"))
            if hub.refuses and hub.refuses in self.path:
                return self.reply(403, {"error": "no"})
            return self.unless_failing(lambda: hub.answer(url, self.path, body))

        def do_GET(self):
            hub.requests.append(self.path)
            if "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": name, "size": len(it), "oid": "0"} for name, it in hub.files.items()
                ]
                return self.unless_failing(lambda: listing)
            if not (asked := re.fullmatch(r"/api/models/([^/]+/[^/?]+)", self.path)):
                return self.send_error(404)
            return self.reply(200, {"id": asked[1], "private": not hub.is_public})

        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

        def unless_failing(self, answer):
            if not (hub.failures and hub.failures[0][0] in self.path):
                return self.reply(200, answer())
            _, status, headers = hub.failures.pop(0)
            return self.reply(status, {"error": "later"}, headers) if status else answer()

        def reply(self, status, content, headers=None):
            self.send_response(status)
            for header in (headers or {}).items():
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        files_url = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files_url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_from_the_environment")  # so that no stored login is read
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.is_open.set()
            server.shutdown()
