"""Compare the manual with the code. The table of config keys has its own test, in tests/config."""

import ast
import re
from functools import cache

import pytest
from typer.main import get_command

from tests.support.pages import CHECKOUT
from xsp.commands.main import app
from xsp.config import keys
from xsp.config.compat import options
from xsp.objectives.registry import OBJECTIVES
from xsp.testing.command import app as suite

PAGES = sorted([*CHECKOUT.glob("README*.md"), *CHECKOUT.glob("docs/*.md"), CHECKOUT / "benchmarks/README.md"])
COMMANDS = {**get_command(app).commands, "xsp.testing": get_command(suite)}
COMMAND_PAGES = {
    "train": "training",
    "export": "checkpoints",
    "check": "dry-run",
    "plan": "dry-run",
    "xsp.testing": "extending",
}
"""The page that documents each command. Any other command has a page with its own name."""

READ_BY_LIBRARIES = {"HF_HOME", "HF_ENDPOINT", "HF_TOKEN", "HF_HUB_ETAG_TIMEOUT", "TMPDIR"}
AFTER_SLURM = {"JOB_ID", "STEP_ID", "RESTART_COUNT", "SRUN_COMM_PORT"}
"""The source adds the prefix SLURM_ to these names."""
VALUES = {"MS_SCHED"}
"""Strings that look like variable names, but are values."""
OBJECTIVE_KEYS = {
    f"objective.{key}"
    for name in ("sft", "dpo", "reward", "distill", "policy")
    for key in OBJECTIVES.load(name).model_fields
}

every_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.relative_to(CHECKOUT).as_posix())


def read(path):
    return path.read_text("utf-8")


def page(name):
    return read(CHECKOUT / "docs" / f"{name}.md")


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", read(path))


def first_column(text):
    """Return every code span in the first column of the text's tables."""
    return [name for cell in re.findall(r"(?m)^\| (.*?) \|", text) for name in re.findall("`(.*?)`", cell)]


@cache
def sources():
    return [read(path) for folder in ("xsp", "backends", "models") for path in (CHECKOUT / folder).rglob("*.py")]


def strings(source):
    """Yield the string literals of a module, with {} in place of each value in an f-string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def anchors(path):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def variables_of(source):
    """Return the environment variables that a module uses.

    A name can reach os.environ through a table, so in a module that uses os.environ every UPPER_CASE string counts.
    """
    found = set(re.findall(r"\bXSP_[A-Z_]+", source))
    if "os.environ" in source or "getenv" in source:
        found.update(re.findall(r'(?:environ(?:\[|\.\w+\()|getenv\()"(\w+)"', source))
        found.update(re.findall(r'"(\w+)" (?:not )?in os\.environ', source))
        found.update(text for text in strings(source) if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", text))
    return {f"SLURM_{name}" if name in AFTER_SLURM else name for name in found - VALUES}


def page_of(command):
    return COMMAND_PAGES.get(command, command)


def flags_of(command):
    return {flag for parameter in COMMANDS[command].params for flag in parameter.opts if flag.startswith("--")}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@every_page
def test_every_link_has_its_page_and_its_heading(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_a_readme_links_to_every_other_page(readme):
    others = {path.relative_to(CHECKOUT).as_posix() for path in PAGES} - {readme}
    assert others <= set(re.findall(r"\]\(([^)#]+)", read(CHECKOUT / readme)))


def test_the_manual_lists_exactly_the_variables_of_the_source():
    listed = first_column(page("configuration").partition("## Environment variables")[2])
    assert set(listed) == READ_BY_LIBRARIES.union(*map(variables_of, sources()))


def test_the_manual_names_exactly_the_xsp_variables_of_the_source_the_tests_and_the_workflow():
    def names(texts):
        return {name for text in texts for name in re.findall(r"\bXSP_\w*[A-Z0-9]\b", text)}

    tools = [*CHECKOUT.glob("tests/**/*.py"), *CHECKOUT.glob(".github/workflows/*.yml")]
    assert names(map(read, PAGES)) == names([*sources(), *map(read, tools)])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_page_has_all_its_flags(command):
    assert flags_of(command) <= flags_in(page(page_of(command)))


@pytest.mark.parametrize("name", sorted({page_of(command) for command in COMMANDS}))
def test_a_page_lists_only_flags_of_the_commands_that_it_documents(name):
    real = {flag for command in COMMANDS if page_of(command) == name for flag in flags_of(command)}
    assert flags_in(" ".join(first_column(page(name)))) <= real


@every_page
def test_every_test_and_example_that_is_named_exists(path):
    named = re.findall(r"(?<![\w/])(?:tests|examples)/[\w./-]*\w", read(path))
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


def test_the_glossary_maps_other_trainers_terms_to_real_keys():
    tables = page("glossary").partition("## Terms of other trainers")[2]
    xsp_column = " ".join(re.findall(r"(?m)^\| .*? \| (.*?) \|", tables))
    named = set(re.findall(r"`(\w+\.\w+)", xsp_column))
    assert named
    assert named <= set(keys.FIELDS)


@every_page
def test_every_command_that_is_shown_has_real_flags_and_keys(path):
    text = read(path).replace("\\\n", " ")
    for command, arguments in re.findall(rf"(?:\bxsp|-m) ({'|'.join(COMMANDS)}) ([^`#\n]*)", text):
        assert {flag for flag in flags_in(arguments) if not options.named(flag)} <= flags_of(command), arguments
        assert set(re.findall(r"(?<![\w.])(\w+\.\w+)=", arguments)) <= {*keys.FIELDS, *OBJECTIVE_KEYS}, arguments


def test_the_page_on_objectives_lists_exactly_their_keys():
    assert {name for name in first_column(page("objectives")) if name.startswith("objective.")} == {
        "objective.name",
        *OBJECTIVE_KEYS,
    }


def test_every_quoted_error_is_in_the_source():
    messages = "\n".join(text for source in sources() for text in strings(source))
    quoted = first_column(page("errors"))
    assert quoted
    patterns = {quote: ".*".join(re.escape(piece.strip()) for piece in quote.split("...")) for quote in quoted}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, messages)] == []
