"""A `latentguard serve` process on loopback, for the tests and for the soak."""

import json
import os
import re
import subprocess
import sys
import time

import httpx
import openai

MAIN = "from guardrail.cli.app import main; main()"


def lay_out(folder, pair, policies):
    """Saves a model, its tokenizer and its policies where `Server` looks for them."""
    for part in pair:
        part.save_pretrained(folder / "model")
    for policy in policies:
        (folder / f"{policy.name}.yaml").write_text(json.dumps(policy.model_dump(mode="json", exclude_defaults=True)))


class Server:
    def __init__(self, folder, name, *flags):
        self.log, self.stderr = folder / f"{name}.jsonl", folder / f"{name}.txt"
        policies = [f"--policy={path.name}" for path in sorted(folder.glob("*.yaml"))]
        command = [sys.executable, "-c", MAIN, "serve", "-m", "model", "--port", "0", "--audit", self.log, *policies]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        with self.stderr.open("w") as stderr:
            self.process = subprocess.Popen([*command, *flags], cwd=folder, env=environment, stderr=stderr)

    def ready(self):
        while not (found := re.search(r"Serving on (\S+)\n", self.stderr.read_text())):
            assert self.process.poll() is None, self.stderr.read_text()
            time.sleep(0.05)
        self.url = found[1]
        self.client = openai.OpenAI(base_url=self.url, api_key="key", max_retries=0, timeout=60)
        self.http = httpx.Client(base_url=self.url[:-3], headers={"authorization": "Bearer key"}, timeout=60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def events(self, user):
        """The audit events of this user's requests, once there is one."""
        for _ in range(1200):
            events = map(json.loads, self.log.read_text().split("\n")[:-1])
            if found := [event for event in events if event.get("metadata", {}).get("user") == user]:
                return found
            time.sleep(0.05)
        raise AssertionError("no audit event")
