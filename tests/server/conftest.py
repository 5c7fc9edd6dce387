import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from server.process import Server, lay_out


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
    model, tokenizer = tiny.build(max_position_embeddings=8192)
    model.get_output_embeddings().weight.data[[0, 1, 2, *tiny.bad_tokens(tokenizer)]] = 0
    policies = [tiny.policy(name, action="block", applies_to=f"{name}put") for name in ("in", "out")]
    lay_out(folder, (model, tokenizer), policies)
    url = f"http://127.0.0.1:{_mock.server_port}/v1"
    servers = [
        Server(folder, "direct", "--api-key", "key\n", "--max-body-bytes", "20000"),
        Server(folder, "proxy", "--upstream", url, "--max-requests", "2"),
    ]
    try:
        for server in servers:
            server.ready()
        yield servers
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def direct(_servers):
    return _servers[0]


@pytest.fixture
def proxy(_servers):
    return _servers[1]
