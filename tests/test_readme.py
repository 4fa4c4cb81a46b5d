"""The commands of both READMEs and of docs/first-run.md, run as they stand."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.commands.jobs import CONFIG, SHAPES, read_metrics, succeed

CHECKOUT = Path(__file__).parents[1]
HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGES = {"README.md": {"sh"}, "README.zh.md": {"sh"}, "docs/first-run.md": {"sh", "python"}}
"""Those of each page's blocks that are run."""
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (CHECKOUT / page).read_text("utf-8"))


def commands(page):
    """Each with its further lines or its here-document, and without its comment."""
    script = re.sub(r" +# .*", "", "".join(blocks(page, "sh")))
    return re.findall(r".*<<'END'\n(?:.*\n)*?END|(?:.*\\\n)*.+", script)


def write_model(folder):
    """The tiny job's model, with a token for each byte and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    size = tokenizer.get_vocab_size()

    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": size, "max_position_embeddings": 4096}))
    random, shapes = np.random.default_rng(0), SHAPES | {"embed_tokens": (size, CONFIG["hidden_size"])}
    weights = {
        f"model.{name}.weight": random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


@pytest.fixture
def clone(tmp_path):
    """What the commands need of a clone after `make demo`. A folder comes before a hub id of the same name."""
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    write_model(tmp_path / HUB_ID)
    return tmp_path


def run(command, clone):
    if command.startswith("make "):
        succeed(["make", "--dry-run", *command.split()[1:]], cwd=CHECKOUT)
    elif install := re.fullmatch(r'pip install "\.\[(.*)\]"', command):
        assert set(install[1].split(",")) <= extras()  # tests/test_install.py does the installing.
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        succeed(["bash", "-c", command], cwd=clone, PATH=path, XSP_BACKEND="", HF_HUB_OFFLINE="1", **NO_CARDS)


def extras():
    project = (CHECKOUT / "pyproject.toml").read_text("utf-8")
    return set(re.findall(r"(?m)^([\w-]+) = ", project.split("[project.optional-dependencies]")[1].split("\n[")[0]))


def test_both_readmes_have_the_same_commands():
    assert commands("README.md") == commands("README.zh.md")


@pytest.mark.parametrize("page", LANGUAGES)
def test_no_block_escapes_being_run(page):
    assert set(re.findall(r"(?m)^```(.*)", (CHECKOUT / page).read_text("utf-8"))[::2]) <= LANGUAGES[page]


def test_the_first_run_names_every_extra():
    assert extras() <= set(re.findall(r"`([\w-]+)`", (CHECKOUT / "docs/first-run.md").read_text("utf-8")))


@pytest.mark.slow
def test_the_readmes_commands_run(clone):
    for command in commands("README.md"):
        run(command, clone)
    assert (clone / "runs/xsp/final/model.safetensors").is_file()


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
