import csv
import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import pytest
from sample_events import HOSTILE, events, line, request, write

from guardrail.audit.events import Texts
from guardrail.cli.audit import listing

EVENTS = list(events(60, rate=0.4))
SCHEMA = Path(__file__).parents[2] / "docs" / "audit-schema.json"


@pytest.fixture(autouse=True)
def log(tmp_path):
    return write(tmp_path / "default.jsonl", EVENTS)


def ids(result):
    return [record["request_id"] for record in result.records]


def test_list_applies_the_filters(cli):
    flags = ["--since", "2026-03-01T00:10", "--action", "steer", "-p", "toxicity", "--metadata", "tenant=acme"]
    steered = [event for event in EVENTS[10:] if event.action == "steer" and event.policies[0].fired]
    expected = [event.request_id for event in steered if event.metadata["tenant"] == "acme"]
    assert ids(cli("audit", "list", "--json", *flags)) == expected != []


@pytest.mark.parametrize(("limit", "count"), [(2, 2), (10**20, 60)])
def test_list_stops_at_its_limit(cli, limit, count):
    assert ids(cli("audit", "list", "--json", "-n", limit)) == [event.request_id for event in EVENTS[1 : count + 1]]


def test_a_time_may_be_an_age(cli, log):
    write(log, [request(time=datetime(2020, 1, 1, tzinfo=UTC)), request(request_id="new", time=datetime.now(UTC))])
    assert ids(cli("audit", "list", "--json", "--since", "2h")) == ["new"]


def test_tail_gives_the_latest_whatever_the_order_of_the_files(cli, log, tmp_path):
    files = write(log, EVENTS[-2:]), write(tmp_path / "old.gz", EVENTS[:-2])
    assert ids(cli("audit", "tail", "-n", 3, "--json", *files)) == [event.request_id for event in EVENTS[-3:]]


@pytest.mark.parametrize("count", [0, 1])
def test_follow_goes_on_through_a_rotation(cli, log, monkeypatch, count):
    def rotate_then_interrupt(_):
        if Path("old").exists():
            raise KeyboardInterrupt
        log.rename("old")
        write(log, [request(request_id="new")])

    monkeypatch.setattr(listing.time, "sleep", rotate_then_interrupt)
    assert ids(cli("audit", "tail", "-fn", count, "--json", code=130)) == [EVENTS[-1].request_id] * count + ["new"]


def test_stats_agree_in_every_format_and_report_a_torn_line(cli, log):
    log.write_bytes(log.read_bytes() + line(request())[:40])
    command = ["audit", "stats", "--threshold", "toxicity=-1"]
    result = cli(*command, "--json")
    assert result.records[0]["trials"][0]["would_fire"] == {"count": 60, "rate": 1}
    assert "default.jsonl:62: skipped" in result.stderr
    assert "trial,toxicity=-1,count,60\n" in cli(*command, "--csv").stdout
    assert "toxicity -1 60 100.00%" in " ".join(cli(*command).stdout.split())


@pytest.mark.parametrize("command", ["list", "stats"])
def test_an_empty_log_is_no_mistake(cli, log, command):
    assert "No request matches" in cli("audit", command, write(log, [])).output


def test_a_log_named_in_two_ways_counts_once(cli, log):
    assert cli("audit", "stats", "--json", log, log.name).records[0]["requests"] == 60


def test_metadata_starts_no_formula_where_semicolons_part_the_cells(cli, log):
    metadata = {"name": "Ada;=1+1;"}
    write(log, [request(metadata=metadata)])
    rows = cli("audit", "list", "--csv").stdout.splitlines()
    assert not any(cell.startswith("=") for row in csv.reader(rows, delimiter=";") for cell in row)
    assert json.loads(next(csv.DictReader(rows))["metadata"]) == metadata


def test_show_has_the_decision_and_each_token_by_layer(cli, log):
    event = request("block", request_id="abc")
    write(log, [event, request(request_id="xy"), request(request_id="xyz")])
    shown, excerpt = " ".join(cli("audit", "show", "a").stdout.split()), event.firings[1].excerpt
    assert shown.startswith("The request was blocked by toxicity.")
    assert f"18 ' idiot' * {excerpt.scores[-1]:.3f} 1.00 yes {excerpt.cosines[-1][0]:.3f}" in shown
    assert ids(cli("audit", "show", "xy", "--json")) == ["xy"]
    assert "several ids" in cli("audit", "show", "x", code=2).stderr


@pytest.mark.parametrize("command", ["list", "list --csv", "tail --json", "stats", "stats --csv", "show ="])
def test_recorded_text_stays_text(cli, log, command):
    policy = request("flag").policies[0].model_copy(update={"name": HOSTILE})
    texts = Texts(reply=HOSTILE)
    write(log, [request("flag", request_id=HOSTILE, policies=[policy], metadata={HOSTILE: HOSTILE}, texts=texts)])
    out = cli("audit", *command.split()).stdout
    assert "[bold red]x[/]" in out
    assert not set(out) & set("\x1b\x07\u202e")
    assert "\nnext" not in out
    if "--csv" in command:
        assert not any(cell.startswith("=") for row in csv.reader(out.splitlines()) for cell in row)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("list absent", "can't read the audit log absent"),
        ("list ~no-such-user/log", "can't find the home folder"),
        ("tail -f ~no-such-user/log", "can't find the home folder"),
        ("verify ~no-such-user/log", "can't find the home folder"),
        ("report -o ~no-such-user/page.html", "can't find the home folder"),
        ("list --since yesterday", "--since can't be 'yesterday'"),
        ("list --since 1h --until 2h", "earlier than"),
        ("list --metadata tenant", "KEY=VALUE"),
        ("list --csv --json", "not both"),
        ("stats --threshold toxicity=nan", "from -1 to 1"),
        ("stats --threshold toxic=0.4", "financial_advice, toxicity"),
        ("show zzz", "no request id starts with 'zzz'"),
    ],
)
def test_a_mistake_is_named(cli, command, message):
    assert message in cli("audit", *command.split(), code=2).stderr


def test_the_published_schema_is_current_and_fits_events(cli):
    schema = json.loads(cli("audit", "schema").stdout)
    assert schema == json.loads(SCHEMA.read_text()), "run: latentguard audit schema > docs/audit-schema.json"
    for event in (EVENTS[0], request("block")):
        jsonschema.validate(json.loads(line(event)), schema)


def test_stats_import_no_torch():
    code = "from guardrail.cli.app import app; app(['audit', 'stats'], standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"import sys; {code}; assert 'torch' not in sys.modules"], check=True)
