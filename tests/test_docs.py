"""The pages' samples run, their commands parse, and their links lead somewhere."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import tiny
import tiny_judge
from typer.main import get_command

from guardrail import LatentGuard
from guardrail.cli.app import app
from guardrail.config_file import read_config
from guardrail.evaluation import thesis
from guardrail.policy import loading

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples(page, language):
    """Each comes after enough blank lines that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCE.finditer(text) if m[1] == language]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if samples(p, language)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Stand-ins for the hub's models, and for the built-in policies, which a random model can't learn."""
    folder = tmp_path_factory.mktemp("docs")
    for name, depth in (("model", 4), ("deep", 24)):  # the sweep names layers up to 22
        for part in tiny.build(max_position_embeddings=2048, num_hidden_layers=depth):
            part.save_pretrained(folder / name)
    tiny_judge.save(folder / "judge", labels=("positive", "toxic"))
    for name, path in loading.built_in_policies().items():
        learnt = tiny.policy(name).model_dump_json(exclude_unset=True)
        (folder / f"{name}.yaml").write_text(learnt if loading.load_policy(name).examples else path.read_text())
    return folder


@pytest.fixture
def closing_guards(monkeypatch):
    """Samples leave their guards open, as a script would."""
    guards, start = [], LatentGuard.__init__

    def remember(guard, *arguments, **options):
        start(guard, *arguments, **options)
        guards.append(guard)

    monkeypatch.setattr(LatentGuard, "__init__", remember)
    yield
    for guard in reversed(guards):
        guard.close()


@pages_with("python")
@pytest.mark.usefixtures("closing_guards")
def test_a_pages_python_runs_from_top_to_bottom(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "built_in_policies", lambda: {path.stem: path for path in stand_ins.glob("*.yaml")})
    monkeypatch.setattr(thesis, "JUDGE", str(stand_ins / "judge"))
    model = stand_ins / ("deep" if page.name == "thesis.md" else "model")
    names = {"__name__": "__main__"}
    for sample in samples(page, "python"):
        sample = re.sub(r"(HuggingFaceTB|meta-llama)/[\w.-]+", model.as_posix(), sample)
        sample = sample.replace("unitary/toxic-bert", (stand_ins / "judge").as_posix())
        exec(compile(sample, page, "exec"), names)


@pages_with("yaml")
def test_a_pages_yaml_is_a_valid_policy_or_config(page, tmp_path):
    for sample in samples(page, "yaml"):
        for name in re.findall(r"\w+\.(?:txt|csv)", sample):
            header = "text\n" * name.endswith(".csv")
            (tmp_path / name).write_text(f"{header}One line of {name}\nAnother line of {name}\n")
        (tmp_path / "policy.yaml").write_text(sample, encoding="utf-8")
        (read_config if re.search("^model:", sample, re.MULTILINE) else loading.load_policy)(tmp_path / "policy.yaml")


def command_lines(page):
    """The arguments of each `latentguard` in the page's shell samples."""
    for sample in samples(page, "sh"):
        for line in sample.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^|[\s/])latentguard (.*)", line.partition(" #")[0]):
                yield list(takewhile(lambda word: word not in ("|", ">", "&", "&&"), shlex.split(found[1])))


def parse(arguments):
    """Converts every flag and argument as the command would, and runs nothing."""
    command = get_command(app)
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        raise LookupError(f"no such command: {arguments[0]}")
    command.make_context("latentguard", list(arguments))


@pytest.mark.parametrize(
    "arguments", [pytest.param(line, id=f"{p.name}: {' '.join(line)}") for p in PAGES for line in command_lines(p)]
)
def test_a_command_line_parses(arguments):
    parse(arguments)


@pytest.mark.parametrize("line", ["chek", "audit tale", "check --rol user", "serve --port many", "audit show"])
def test_a_wrong_command_line_does_not_parse(line):
    with pytest.raises(Exception, match=r"(?i)no such|valid|missing"):
        parse(line.split())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= {target for target, _ in links(ROOT / "README.md")}
