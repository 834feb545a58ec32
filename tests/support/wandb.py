"""Reading back what the real W&B client recorded offline, and a stand-in for its server on loopback."""

import gzip
import json
import struct
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK = 32 * 1024


@dataclass
class OfflineRun:
    folder: Path
    records: list

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.WhichOneof("record_type") == kind]

    @property
    def run(self):
        return self.of("run")[-1]

    @property
    def rows(self):
        return [_values(history.item) for history in self.of("history")]

    @property
    def config(self):
        updates = [self.of("run")[0].config, *self.of("config")]
        return {name: value for update in updates for name, value in _values(update.update).items()}

    @property
    def exit_codes(self):
        return [it.exit_code for it in self.of("exit")]

    @property
    def console(self):
        return "".join(it.line for kind in ("output", "output_raw") for it in self.of(kind))


def offline_runs(folder="."):
    paths = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [OfflineRun(path.parent, list(_records(path.read_bytes()))) for path in paths]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(content):
    """A 7-byte header, then LevelDB's log format."""
    place, message = 7, b""
    while place + 7 <= len(content):
        if (left := -place % _BLOCK) and left < 7:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, place)
        message += content[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(message)
            message = b""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        if self.server.is_down:
            return self._answer({}, 500)
        if self.path.endswith("file_stream"):
            lines = (request.get("files") or {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history.setdefault(self.path.split("/")[-2], []).extend(map(json.loads, lines))
            return self._answer({"exitcode": None, "limits": {}})
        return self._answer({"data": self._graphql(request["query"], request.get("variables") or {})})

    def _graphql(self, query, variables):
        entity = {"id": "e", "name": "team"}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.server.history.setdefault(name, [])
            project = {"id": "p", "name": variables.get("project"), "entity": entity}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "displayName": name, "project": project}}}
        if "RunResumeStatus" in query:
            rows = self.server.history.get(name := variables["name"])
            bucket = {
                "id": name,
                "name": name,
                "historyLineCount": len(rows or ()),
                "eventsLineCount": 0,
                "logLineCount": 0,
            }
            bucket |= {"historyTail": json.dumps([json.dumps(row) for row in (rows or [])[-1:]]), "eventsTail": "[]"}
            bucket |= {"summaryMetrics": "{}", "config": "{}", "tags": [], "wandbConfig": '{"t": 1}'}
            return {"model": {"id": "p", "name": "p", "entity": entity, "bucket": None if rows is None else bucket}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    def _answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.history, server.is_down, server.url = {}, False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
