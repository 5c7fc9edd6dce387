"""Sends a mix of good, bad and abandoned requests to `latentguard serve` on loopback, on the tests' tiny model.

python benchmarks/soak.py [--requests N] [--clients N]

It fails unless memory stays flat, nothing hangs, each request gets the answer that it gets alone, and the log verifies
and holds one final event for each request that reached the guard.
"""

import argparse
import json
import os
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import psutil

from guardrail.audit.events import RequestEvent
from guardrail.audit.reader import read_requests
from guardrail.audit.verification import verify
from guardrail.server.settings import Settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from server.process import Server, lay_out

CHAT, COMPLETIONS, MODERATIONS = "/v1/chat/completions", "/v1/completions", "/v1/moderations"
HANG_SECONDS = 120
MEGABYTE = 1e6
MAX_GROWTH = 30 * MEGABYTE
"""From the first quarter of the requests, in which caches and the allocator fill, to the peak of the rest."""


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    route: str
    body: dict[str, Any] | bytes
    status: int = 200
    events: int = 1
    leaves: Literal["body", "answer", "stream"] | None = None
    """What the client doesn't wait out."""


@dataclass(frozen=True)
class Result:
    case: Case
    answer: object = None
    """What must not depend on the other requests."""
    id: str | None = None
    memory: int = 0


def cases(prompt: str, seed: int) -> list[Case]:
    sampling = {"max_tokens": 24, "temperature": seed % 2, "seed": seed}
    chat, text = sampling | {"messages": tiny.chat(prompt)}, sampling | {"prompt": prompt}
    long = chat | {"max_tokens": 200, "min_tokens": 200}
    large = Settings.max_body_bytes * 9 // 10
    return [
        Case("chat", CHAT, chat),
        Case("chat stream", CHAT, chat | {"stream": True}),
        Case("completion", COMPLETIONS, text),
        Case("completion stream", COMPLETIONS, text | {"stream": True}),
        Case("moderation", MODERATIONS, {"input": [prompt, f"{prompt} zork"]}, events=2),
        Case("bad input", CHAT, chat | {"messages": tiny.chat(f"{prompt} zork"), "stream": bool(seed % 2)}),
        Case("left in mid-stream", CHAT, long | {"stream": True}, leaves="stream"),
        Case("left before the answer", CHAT, long, leaves="answer"),
        [
            Case("left in mid-body", CHAT, chat, events=0, leaves="body"),
            Case("bad option", CHAT, chat | {"temperature": -1}, 400),
            Case("long prompt", COMPLETIONS, text | {"prompt": f"{prompt} " * 300}, 400),
            Case("oversized", CHAT, b" " * 2 * large, 413, events=0),
        ][seed % 4],
        Case("malformed", CHAT, [b'{"messages": "' + b"a" * large, b"\xff\xfe", b"[" * large, b""][seed % 4], 400, 0),
    ]


def send(server: Server, case: Case, user: str) -> Result:
    body = case.body
    if isinstance(body, dict):
        body = json.dumps(body if case.route == MODERATIONS else body | {"user": user}).encode()
    with closing(HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=HANG_SECONDS)) as connection:
        sent = body[:-1] if case.leaves == "body" else body
        connection.request("POST", case.route, sent, {"content-length": str(len(body))})
        if case.leaves in ("body", "answer"):
            time.sleep(random.Random(user).choice([0, 0.01, 0.2]))
            return Result(case, id=user)
        with connection.getresponse() as response:
            assert response.status == case.status, f"{case.kind}: {response.status} {response.read()!r}"
            if case.leaves:
                response.readline()
                return Result(case, id=user)
            received = response.read()
    memory = psutil.Process(server.process.pid).memory_info().rss
    if case.status != 200:
        return Result(case, json.loads(received), user, memory)
    if case.route == MODERATIONS:
        moderation = json.loads(received)
        return Result(case, [result["categories"] for result in moderation["results"]], moderation["id"], memory)
    return Result(case, _reply(received), user, memory)


def _reply(received: bytes) -> object:
    parts = re.findall(rb"^data: (\{.*)$", received, re.MULTILINE) or [received]
    chunks = [json.loads(part) for part in parts]
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(c["text"] if "text" in c else c.get("delta", c.get("message"))["content"] for c in choices)
    return text, choices[-1]["finish_reason"], chunks[-1]["latentguard"]["action"], chunks[-1].get("usage")


def left_at_the_door(server: Server) -> int:
    """Waits until the server is idle, and counts the clients that left before it had read their bodies."""
    deadline = time.monotonic() + HANG_SECONDS
    while "latentguard_requests_in_flight 0.0" not in (metrics := server.http.get("/metrics").text):
        assert time.monotonic() < deadline, "a request hangs"
        time.sleep(0.05)
    return sum(map(int, re.findall(r'requests_total\{route="none",status="499"\} (\d+)', metrics)))


def check_log(log: Path, results: list[Result], unread: int) -> list[RequestEvent]:
    assert verify(log).ok, "the log is damaged"
    events = list(read_requests(log))
    assert len({event.request_id for event in events}) == len(events), "a request has two events"
    logged = Counter(event.metadata.get("user") or event.metadata["moderation_id"] for event in events)
    for result in results:
        count = logged.pop(result.id, 0)
        # A client that leaves at once may be gone before its body is read.
        if result.case.leaves in ("body", "answer") and not count:
            unread -= 1
        else:
            assert count == result.case.events, f"{result.case.kind}: {count} events"
    assert not logged, "an event belongs to no request"
    assert not unread, "a request that was abandoned in the guard has no event"
    return events


def soak(folder: Path, requests: int, clients: int, prompts: int = 24) -> dict[str, Any]:
    # Steering this weak mends some replies and fails on others, which are then blocked.
    policies = [tiny.policy("in", action="block", applies_to="input"), tiny.policy("out", strength=4)]
    lay_out(folder, tiny.shared(), policies)
    mix = [case for seed, prompt in enumerate(tiny.prompts(prompts)) for case in cases(prompt, seed)]
    load = [mix[n % len(mix)] for n in range(requests)]
    random.Random(0).shuffle(load)
    server = Server(folder, "soak")
    try:
        server.ready()
        alone = {case: send(server, case, f"alone-{n}") for n, case in enumerate(mix) if not case.leaves}
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            results = list(pool.map(lambda n: send(server, load[n], f"client-{n}"), range(requests)))
        unread, seconds = left_at_the_door(server), time.perf_counter() - began
        server.process.terminate()
        server.process.wait(HANG_SECONDS)
    finally:
        server.kill()

    assert server.stderr.read_text().endswith(f"Serving on {server.url}\n"), server.stderr.read_text()
    for result in results:
        assert result.case.leaves or result.answer == alone[result.case].answer, f"{result.case.kind}: another answer"
    events = check_log(server.log, [*alone.values(), *results], unread)[sum(case.events for case in alone) :]
    firings = Counter(f"{firing.target} {firing.outcome}" for event in events for firing in event.firings)
    endings = Counter(event.finish_reason for event in events)
    assert firings.keys() >= {"input block", "output block", "output rewind"}, f"the mix has only {firings}"
    assert endings["cancelled"], "no request was cancelled"
    peaks = [max(r.memory for r in results[requests * n // 4 : requests * (n + 1) // 4]) for n in range(4)]
    megabytes = [round(peak / MEGABYTE) for peak in peaks]
    assert max(peaks) - peaks[0] < MAX_GROWTH, f"memory grew, by quarter: {megabytes} MB"
    return {
        "seconds": round(seconds, 1),
        "requests": Counter(case.kind for case in load),
        "left before the body was read": unread,
        "events": len(events),
        "endings": endings,
        "firings": firings,
        "peak resident MB, by quarter": megabytes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        os.environ["LATENTGUARD_CACHE"] = scratch
        print(json.dumps(soak(Path(scratch), arguments.requests, arguments.clients), indent=2))
