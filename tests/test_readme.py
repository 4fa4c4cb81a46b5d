"""Run the commands of both READMEs and of docs/first-run.md exactly as they are written."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.commands.jobs import read_metrics, succeed
from tests.support.pages import CHECKOUT, blocks

LANGUAGES = {"README.md": {"sh"}, "README.zh.md": {"sh"}, "docs/first-run.md": {"sh", "python"}}
"""The languages of the code blocks that the tests run, for each page."""
NO_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}


def commands(page):
    """Return a page's shell commands, with their continuation lines and here-documents but without comments."""
    script = re.sub(r" +# .*", "", "".join(blocks(page, "sh")))
    return re.findall(r".*<<'END'\n(?:.*\n)*?END|(?:.*\\\n)*.+", script)


def run(command, clone):
    if command.startswith("make "):
        succeed(["make", "--dry-run", *command.split()[1:]], cwd=CHECKOUT)
    elif install := re.fullmatch(r'pip install "\.\[(.*)\]"', command):
        assert set(install[1].split(",")) <= extras()  # tests/test_install.py does the installing.
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        succeed(["bash", "-c", command], cwd=clone, PATH=path, XSP_BACKEND="", HF_HUB_OFFLINE="1", **NO_DEVICES)


def extras():
    project = (CHECKOUT / "pyproject.toml").read_text("utf-8")
    return set(re.findall(r"(?m)^([\w-]+) = ", project.split("[project.optional-dependencies]")[1].split("\n[")[0]))


def test_both_readmes_have_the_same_commands():
    assert commands("README.md") == commands("README.zh.md")


@pytest.mark.parametrize("page", LANGUAGES)
def test_every_code_block_is_in_a_language_that_is_run(page):
    assert set(re.findall(r"(?m)^```(.*)", (CHECKOUT / page).read_text("utf-8"))[::2]) <= LANGUAGES[page]


def test_the_installation_page_names_every_extra():
    assert extras() <= set(re.findall(r"`([\w-]+)`", (CHECKOUT / "docs/installation.md").read_text("utf-8")))


@pytest.mark.slow
def test_the_readmes_commands_run(clone):
    for command in commands("README.md"):
        run(command, clone)
    assert (clone / "runs/xsp/final/model.safetensors").is_file()


@pytest.mark.long
def test_the_manuals_dpo_run_learns_its_pairs(tmp_path):
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    succeed(["bash", "-c", f"PATH={Path(sys.executable).parent} {commands('docs/objectives.md')[0]}"], cwd=tmp_path)
    lines = read_metrics(tmp_path / "runs/dpo")
    assert min(line["rewards/accuracies"] for line in lines[len(lines) // 2 :]) > 0.9


@pytest.mark.slow
def test_the_first_run_goes_from_chats_to_generated_text(clone):
    for command in commands("docs/first-run.md"):
        run(command, clone)
    first, *_, last = read_metrics(clone / "runs/chats")
    assert last["loss"] < first["loss"]
    assert last["targets"] < last["tokens"]

    (code,) = blocks("docs/first-run.md", "python")
    text = succeed([sys.executable, "-c", code], cwd=clone, HF_HUB_OFFLINE="1", PYTHONUTF8="1").stdout
    assert re.search(r"\?<end><assistant>.", text.strip(), re.DOTALL)
