import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
import tiny

MAIN = "from guardrail.cli.app import main; main()"


class Server:
    """A `latentguard serve` process on loopback."""

    def __init__(self, folder, name, *flags):
        self.log = folder / f"{name}.jsonl"
        command = [sys.executable, "-c", MAIN, "serve", "-m", "model", "-p", "out.yaml", "-p", "in.yaml", "--port", "0"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self.process = subprocess.Popen(
            [*command, "--audit", self.log, *flags], cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
        )

    def ready(self):
        said = ""
        while not (found := re.search(r"Serving on (\S+)", said)):
            line = self.process.stderr.readline()
            assert line, said
            said += line
        self.url = found[1]
        self.client = openai.OpenAI(base_url=self.url, api_key="key", max_retries=0, timeout=60)
        self.http = httpx.Client(base_url=self.url[:-3], headers={"authorization": "Bearer key"}, timeout=60)

    def events(self, user):
        """The audit events of this user's requests, once there is one."""
        for _ in range(1200):
            events = map(json.loads, self.log.read_text().split("\n")[:-1])
            if found := [event for event in events if event.get("metadata", {}).get("user") == user]:
                return found
            time.sleep(0.05)
        raise AssertionError("no audit event")


class Script(BaseHTTPRequestHandler):
    """An upstream that sends `server.script`: a dict is sent as JSON, and a function is called."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body | {"key": self.headers["authorization"]})
        self.send_response(self.server.status)
        self.end_headers()
        for step in self.server.script:
            if callable(step):
                step()
            else:
                self.wfile.write((f"data: {json.dumps(step)}\n\n" if body.get("stream") else json.dumps(step)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def _mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Script) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def upstream(_mock):
    _mock.script, _mock.seen, _mock.status = [], [], 200
    return _mock


@pytest.fixture(scope="session")
def _servers(tmp_path_factory, _mock, _private_folders):
    folder = tmp_path_factory.mktemp("server")
    for part in tiny.build(max_position_embeddings=8192):
        if hasattr(part, "generation_config"):
            part.get_output_embeddings().weight.data[[0, 1, 2, *tiny.bad_tokens(tiny.byte_tokenizer())]] = 0
        part.save_pretrained(folder / "model")
    for name, target in {"out": "output", "in": "input"}.items():
        policy = tiny.policy(name, action="block", applies_to=target).model_dump(mode="json", exclude_defaults=True)
        (folder / f"{name}.yaml").write_text(json.dumps(policy))
    url = f"http://127.0.0.1:{_mock.server_port}/v1"
    servers = [
        Server(folder, "direct", "--api-key", "key", "--max-body-bytes", "20000"),
        Server(folder, "proxy", "--upstream", url, "--max-requests", "2"),
    ]
    try:
        for server in servers:
            server.ready()
        yield servers
    finally:
        for server in servers:
            server.process.kill()
            server.process.communicate()


@pytest.fixture
def direct(_servers):
    return _servers[0]


@pytest.fixture
def proxy(_servers):
    return _servers[1]
