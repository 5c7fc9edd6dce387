import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import tiny

COMMAND = Path(sys.executable).with_name("latentguard")


def address(process, output):
    while not (found := re.search(r"Serving on (\S+)", output.read_text())):
        assert process.poll() is None, output.read_text()
        time.sleep(0.2)
    return found[1]


def test_two_replicas_of_a_fitted_file_answer_alike_and_their_logs_read_together(folder, local, tmp_path):
    local.fitted["words"].save(fitted := tmp_path / "words.safetensors")
    logs, outputs = ([tmp_path / f"{n}.{suffix}" for n in range(2)] for suffix in ("jsonl", "txt"))
    serve = [COMMAND, "serve", "-m", folder, "-p", fitted, "--port", "0", "--engine", "vllm"]
    serve += ["--engine-option", "enforce_eager=true", "--engine-option", "max-model-len=128"]
    replicas = []
    for log, output in zip(logs, outputs, strict=True):
        with output.open("w") as file:
            replicas.append(subprocess.Popen([*serve, "--audit", log], stdout=file, stderr=file))
    try:
        answers = []
        for url in map(address, replicas, outputs):
            bodies = [{"prompt": prompt, "max_tokens": 16} for prompt in tiny.prompts(5)]
            responses = [httpx.post(f"{url}/completions", json=body, timeout=300, trust_env=False) for body in bodies]
            answers.append([response.json()["choices"][0]["text"] for response in responses])
    finally:
        for replica in replicas:
            replica.terminate()
        for replica in replicas:
            replica.wait(60)
    expected = local.variant([local.fitted["words"]]).generate_batch(tiny.prompts(5), max_new_tokens=16)
    assert answers[0] == answers[1] == [reply.text for reply in expected]
    stats, verdict = (
        json.loads(subprocess.check_output([COMMAND, "audit", c, *logs, "--json"])) for c in ("stats", "verify")
    )
    assert (stats["requests"], verdict["writers"], verdict["events"]) == (10, 2, 12)
