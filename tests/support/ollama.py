"""The real Ollama, on a free port of loopback, with folders of its own and its cloud features off."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest

_SECONDS = 180
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ollama:
    def __init__(self, environment):
        self.environment = environment
        """With it, the `ollama` command talks to this server."""

    def create(self, name, folder):
        command = ["ollama", "create", name, "-f", os.path.join(folder, "Modelfile")]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=_SECONDS)
        assert done.returncode == 0, done.stderr[-300:]

    def call(self, path, **request):
        body = json.dumps(request | {"stream": False}).encode() if request else None
        try:
            with _DIRECT.open(f"http://{self.environment['OLLAMA_HOST']}/api/{path}", body, _SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def chat(self, name, messages, **options):
        return self.call("chat", model=name, messages=messages, options={"num_thread": 1, **options})

    def rendered(self, name, messages):
        reply = self.call("chat", model=name, messages=messages, options={"num_thread": 1}, _debug_render_only=True)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def serving(folder):
    if not shutil.which("ollama"):
        pytest.skip("needs `ollama` on PATH: micromamba create -p DIR -c conda-forge 'ollama=*=cpu*'")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    ollama = Ollama({"PATH": os.environ["PATH"], **own})
    with (folder / "server.log").open("wb") as log:
        server = subprocess.Popen(
            ["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _SECONDS
        while True:
            with suppress(OSError):
                ollama.call("version")
                break
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail((folder / "server.log").read_text())
            time.sleep(0.1)
        yield ollama
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # with its runners
        server.wait()
