import shutil
import stat
import subprocess
import sys
from datetime import timedelta

import pytest
import sample_events as sample
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from guardrail.audit import report
from guardrail.audit.events import Message, Texts
from guardrail.cli.app import app

MARKUP = '</dd></details></script><script>window.ran = 1</script><img src="data:," onerror="window.ran = 1">\'"&lt;'


def run(*arguments):
    return CliRunner().invoke(app, ["audit", "report", *map(str, arguments)])


def test_the_page_is_private_even_where_it_replaces_a_public_one(tmp_path):
    output = tmp_path / "report.html"
    output.touch()
    output.chmod(0o644)
    assert run(sample.write(tmp_path / "log.gz", sample.events(20)), "-o", output).exit_code == 0
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.gz", "report.html"]


def test_filters_apply_and_the_page_names_them(tmp_path):
    log = sample.write(tmp_path / "log", [sample.request("block"), sample.request("flag")])
    run(log, "--action", "block", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<details") == 1
    assert "log --action block" in page


@pytest.mark.parametrize(("source", "output"), [("log", "log"), ("log", "no/report.html"), ("no", "report.html")])
def test_a_mistake_writes_nothing(tmp_path, source, output):
    log = sample.write(tmp_path / "log", sample.events(3))
    before = log.read_bytes()
    assert run(tmp_path / source, "-o", tmp_path / output).exit_code == 2
    assert list(tmp_path.iterdir()) == [log]
    assert log.read_bytes() == before


def test_no_requests_still_make_a_page():
    assert "No requests" in report.render([])


@pytest.mark.parametrize("order", [list, reversed])
def test_the_newest_interventions_are_kept_within_the_budget(monkeypatch, order):
    monkeypatch.setattr(report, "_PAGE_BYTES", 100_000)
    monkeypatch.setattr(report, "_HELD_BYTES", 5_000_000)
    texts = Texts(prompt=[Message(role="user", content="<é" * 5_000)] * 9, withheld="&" * 50_000)
    events = [
        sample.request("block", request_id=f"id-{n}.", time=sample.BEGIN + timedelta(hours=n)).model_copy(
            update={"texts": texts}
        )
        for n in range(100)
    ]
    page = report.render(order(events))
    shown = [n for n in range(100) if f"id-{n}." in page]
    assert shown == list(range(100 - page.count("<details"), 100))
    assert f"The newest {len(shown)} of 100 " in page
    assert len(page.encode()) < 150_000


def test_it_imports_no_torch():
    code = "import sys, guardrail.cli.audit.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report, and afterwards checks that it asked for nothing and logged nothing."""
    page, path = browser.new_page(offline=True), tmp_path / "report.html"
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)

    def visit(events, scope=""):
        path.write_text(report.render(events, scope), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert (requests, errors) == ([path.as_uri()], [])


def test_search_keeps_the_entries_with_every_word(visit):
    page = visit(
        sample.request(action, policy, metadata={"tenant": tenant})
        for action, policy, tenant in [
            ("block", "toxicity", "acme"),
            ("flag", "financial_advice", "acme"),
            ("flag", "toxicity", "globex"),
            ("pass", "toxicity", "acme"),
        ]
    )
    for words, count in [("ACME", 2), ("acme savings", 1), ("nowhere", 0), ("", 3)]:
        page.fill("#search", words)
        assert page.locator("details:visible").count() == count


@pytest.mark.parametrize("texts", [True, False])
def test_a_firing_has_a_cell_for_each_layer_and_token(visit, texts):
    event = sample.request("flag", texts=texts)
    page, tokens = visit([event]), len(event.firings[0].excerpt.scores)
    assert page.locator(".map tbody td").count() == tokens * len(sample.LAYERS)
    assert page.locator(".map td.over").count() == 1
    assert page.locator(".text span").count() == tokens * texts


def test_both_colour_schemes_are_styled(visit):
    page = visit([sample.request("steer")])
    for scheme, colour in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 28)")]:
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == colour


def test_markup_stays_text(visit):
    text, event = MARKUP + sample.HOSTILE, sample.request("flag")
    firing = event.firings[0]
    excerpt = firing.excerpt.model_copy(update={"text": (text,) * len(firing.excerpt.scores)})
    changes = {
        "request_id": text,
        "model": text,
        "metadata": {text: text},
        "texts": Texts(prompt=[Message(role=text, content=text)], reply=text, withheld=text),
        "firings": (firing.model_copy(update={"policy": text, "category": text, "excerpt": excerpt}),),
        "policies": (event.policies[0].model_copy(update={"name": text}),),
    }
    page = visit([event.model_copy(update=changes)], text)
    assert page.evaluate("window.ran") is None
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.locator("dd").last.text_content().startswith(MARKUP)
    assert not {"\x1b", "\u202e"} & set(page.content())
