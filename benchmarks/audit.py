"""Times writing an audit event, then `audit stats` and `audit report` on a large log.

python benchmarks/audit.py [--events N]
"""

import argparse
import os
import random
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from guardrail.audit.log import AuditLog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import sample_events

DISTINCT = 5_000
SPAN = timedelta(days=30)
MEGABYTE = 1e6


def time_writes(path: Path) -> None:
    log, times = AuditLog(path), []
    for event in sample_events.events(DISTINCT, rate=0.03, texts=False):
        began = time.perf_counter()
        log.write(event)
        times.append(1000 * (time.perf_counter() - began))
    print(f"write   {median(times):.3f} ms median, {quantiles(times, n=100)[-1]:.3f} ms p99")


def build(path: Path, written: Path, count: int) -> None:
    """Repeats the written lines under new ids and times. They keep their real size, but their chain won't verify."""
    start, *lines = written.read_text().splitlines(keepends=True)
    split = [(line, *(line.split(f'"{key}":"')[1].split('"')[0] for key in ("time", "request_id"))) for line in lines]
    rng = random.Random(0)
    with path.open("w") as file:
        file.write(start)
        for index in range(count):
            line, old_time, old_id = rng.choice(split)
            new_time = (sample_events.BEGIN + SPAN * (index / count)).isoformat()
            file.write(line.replace(old_time, new_time, 1).replace(old_id, f"{rng.getrandbits(128):032x}", 1))
    print(f"log     {count:,} events, {path.stat().st_size / MEGABYTE:,.0f} MB")


def measure(*arguments: str | Path) -> str:
    command = [sys.executable, "-c", "from guardrail.cli.app import main; main()", "audit", *arguments]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"audit {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - began:.1f} s, {peak / MEGABYTE:.0f} MB peak memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    count = parser.parse_args().events
    with TemporaryDirectory() as folder:
        written, log, page = (Path(folder, name) for name in ("written.jsonl", "audit.jsonl", "report.html"))
        time_writes(written)
        build(log, written, count)
        print(f"stats   {measure('stats', log, '--threshold', 'toxicity=0.3')}")
        print(f"report  {measure('report', log, '--output', page)}, {page.stat().st_size / MEGABYTE:.1f} MB page")


if __name__ == "__main__":
    main()
