import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from guardrail.audit.file import FileSink
from guardrail.audit.verification import verify

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses fork, signals and file modes")

PRELUDE = "import os, sys\nfrom guardrail.audit.file import *\nsink = FileSink(sys.argv[1])\n"


def child(path, code):
    return subprocess.run([sys.executable, "-c", PRELUDE + code, path], capture_output=True, timeout=120)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


def test_four_forked_processes_share_a_log_as_new_writers(log):
    code = """
sink({})
for _ in range(4):
    if not os.fork():
        for n in range(100): sink({"text": "x" * 9000})
        os._exit(0)
for _ in range(4): os.wait()
sink({})
"""
    child(log, code)
    verdict = verify(log)
    assert (verdict.ok, verdict.events, verdict.writers, verdict.torn) == (True, 402, 5, 0)


def test_threads_share_a_sink(log):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(FileSink(log), [{}] * 200))
    assert (verify(log).ok, verify(log).events) == (True, 200)


def test_a_kill_in_mid_write_harms_no_other_event(log):
    code = """
sink({})
write = os.write
os.write = lambda descriptor, data: (write(descriptor, data[:30]), os.kill(os.getpid(), 9))
sink({})
"""
    assert child(log, code).returncode == -9
    FileSink(log)({})
    verdict = verify(log)
    assert (verdict.ok, verdict.events, verdict.torn_lines) == (True, 2, (f"{log}:2",))


def test_a_full_disk_leaves_no_partial_line_and_no_gap(log):
    code = """
from resource import *
sink({})
limits = getrlimit(RLIMIT_FSIZE)
setrlimit(RLIMIT_FSIZE, (sink.path.stat().st_size + 20, limits[1]))
try: sink({})
except AuditError as error: print(error)
setrlimit(RLIMIT_FSIZE, limits)
sink({})
"""
    assert f"can't write the audit log {log}" in child(log, code).stdout.decode()
    verdict = verify(log)
    assert (verdict.ok, verdict.events, verdict.torn) == (True, 2, 0)


@pytest.mark.parametrize("copytruncate", [False, True])
def test_the_chain_goes_on_after_rotation(log, copytruncate):
    sink, old = FileSink(log), log.with_suffix(".1")
    sink({})
    if copytruncate:
        shutil.copy(log, old)
        os.truncate(log, 0)
    else:
        log.rename(old)
    sink({})
    assert json.loads(log.read_bytes())["chain"]["sequence"] == 1
    assert verify([log, old]).ok


def test_files_and_new_folders_are_private(tmp_path):
    log = tmp_path / "a" / "b" / "audit.jsonl"
    FileSink(log)({})
    assert [path.stat().st_mode & 0o777 for path in (log, *log.parents[:2])] == [0o600, 0o700, 0o700]


def test_stdout_can_be_the_log(log):
    log.write_bytes(child("/dev/stdout", "sink({}); sink({})").stdout)
    assert (verify(log).ok, verify(log).events) == (True, 2)
