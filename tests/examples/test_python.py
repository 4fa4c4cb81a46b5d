"""The programs in examples/python, and those in the manual."""

import math
import re
import runpy
import sys

import pytest
import torch
from safetensors.numpy import load_file
from torch.nn import functional

from tests.backends.transformers import split
from tests.commands.jobs import succeed, torchrun
from tests.support import reference
from tests.support.equal import assert_close, assert_equal, error
from tests.support.jobs import documents
from tests.support.pages import CHECKOUT, blocks
from tests.support.tiny import HUB_ID
from xsp_torch.transformers import sequence_parallel

pytestmark = pytest.mark.slow

EXAMPLES = CHECKOUT / "examples/python"


def losses_of(name, ranks=2, **options):
    printed = succeed(torchrun(ranks, [EXAMPLES / f"{name}.py"]), **options).stdout
    return [float(loss) for loss in re.findall(r"step \d+ loss (.*)", printed)]


def plain_losses(weights, texts, steps, rate):
    """The examples' model in float64, a document at a time, with nothing of xsp."""
    weights = [torch.tensor(weight, dtype=torch.float64, requires_grad=True) for weight in weights]
    tokens, positions, qkv, qkv_bias, out, out_bias, head = weights
    optimizer = torch.optim.SGD(weights, rate)
    for _ in range(steps):
        losses = []
        for ids in (torch.tensor(list(text.encode())) for text in texts):
            x = tokens[ids] + positions[: len(ids)]
            q, k, v = functional.linear(x, qkv, qkv_bias).unflatten(1, (8, 8)).transpose(0, 1).split([6, 1, 1])
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
            logits = (x + functional.linear(mixed, out, out_bias)) @ head.T
            losses.append(functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
        loss = torch.cat(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize(("name", "framework"), [("torch_loop", "torch-cpu"), ("mindspore_cell", "mindspore-cpu")])
def test_a_model_of_ones_own_trains_as_it_would_unsplit(name, framework, monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", framework)
    opening, made = (EXAMPLES / f"{name}.py").read_text().partition("\nfor step")[0], {}
    exec(opening.replace("sp=2", "sp=1"), made)
    weights = made["model"].parameters() if framework == "torch-cpu" else made["model"].trainable_params()
    expected = plain_losses(map(made["mesh"].ops.to_numpy, weights), made["TEXTS"], 10, 0.2)
    assert losses_of(name, XSP_BACKEND=framework) == pytest.approx(list(expected), rel=1e-5)


@pytest.mark.long
def test_the_peft_example_trains_one_adapter_whatever_dp_is(clone):
    runs = []
    for ranks in (2, 4):
        runs.append(
            (losses_of("peft_lora", ranks, cwd=clone), load_file(clone / "runs/peft/adapter_model.safetensors"))
        )
    assert len(runs[0][0]) == 3
    assert runs[1][0] == pytest.approx(runs[0][0], rel=1e-5)
    assert all(weight.any() for weight in runs[0][1].values())
    assert_close(runs[1][1], runs[0][1])
    assert reference.trained(reference.load(clone / HUB_ID, lora=clone / "runs/peft")).keys()


@pytest.mark.long
def test_the_dpo_example_starts_at_ln_2_and_learns(clone):
    first, second, third = losses_of("dpo", cwd=clone)
    assert first == pytest.approx(math.log(2), abs=1e-6)
    assert first > second > third


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_reward_of_the_grpo_example_rises():
    printed = succeed([sys.executable, EXAMPLES / "grpo.py"]).stdout
    first, *_, last = map(float, re.findall(r"reward (\S+)", printed))
    assert last > first + 0.1


@pytest.mark.long
@pytest.mark.parametrize("code", blocks("docs/trainer.md", "python"), ids=["fit", "Trainer"])
def test_the_manuals_programs_for_the_trainer_run(tmp_path, code):
    (tmp_path / "examples").symlink_to(EXAMPLES.parent)
    assert "step" in succeed([sys.executable, "-c", code], cwd=tmp_path).stdout


PAIR = [document["input_ids"] for document in documents(10, 6, 3)]


def split_preference(mesh, folder, other):
    model, frozen = reference.load(folder), reference.load(other)
    policy = sequence_parallel(model, mesh)
    loss = runpy.run_path(EXAMPLES / "dpo.py")["dpo_loss"](policy, sequence_parallel(frozen, mesh), [PAIR])
    loss.backward()
    policy.sum_gradients()
    return split.result_of(model, loss.item())


def unsplit_preference(folder, other):
    def margin(model):
        prompt, *answers = PAIR
        logits = [model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for answer in answers]
        chosen, rejected = (x.log_softmax(1)[range(len(x)), ids].sum() for x, ids in zip(logits, answers, strict=True))
        return chosen - rejected

    model = reference.load(folder)
    loss = -functional.logsigmoid(0.1 * (margin(model) - margin(reference.load(other)).detach()))
    loss.backward()
    return split.result_of(model, loss.item())


@pytest.mark.parametrize("itself", [True, False], ids=["against itself", "against another model"])
def test_a_preference_pair_on_two_ranks_has_the_unsplit_loss_and_gradients(pool, itself):
    folder = reference.checkpoint()
    other = folder if itself else reference.altered(folder, {"lm_head.weight": lambda weight: weight * 3})
    for found in pool.run(split_preference, folder, other, backend="torch-cpu", sp=2):
        assert (found.loss == pytest.approx(math.log(2), rel=1e-7)) == itself
        assert_equal(found, unsplit_preference(folder, other))


# The program exits before its first update, so that AdamW never allocates its state.
KEEP_FIRST_STEP = """
import os, safetensors.torch, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

def keep(*_):
    if os.environ.get("RANK", "0") == "0":
        grads = {name: weight.grad for name, weight in model.named_parameters()}
        safetensors.torch.save_file({"loss": loss.detach(), **grads}, "step")
    sys.exit()

register_optimizer_step_pre_hook(keep)
"""
# On a CPU, torch's float32 cross-entropy alone can put this model's gradients further from the exact ones than "equal".
LOSS_IN_FLOAT64 = """
from torch.nn import functional

plain = functional.cross_entropy
functional.cross_entropy = lambda logits, *rest, **options: plain(logits.double(), *rest, **options)
"""


def first_step(folder, ranks):
    """The loss and gradients of the manual's program on the real model: on one rank, without the added lines."""
    (diff,) = blocks("docs/transformers.md", "diff")
    assert len(re.findall(r"(?m)^\+", diff)) <= 6
    lines = [line[1:] for line in diff.splitlines() if line[:1] != ("+" if ranks == 1 else "-")]
    opening = KEEP_FIRST_STEP + (LOSS_IN_FLOAT64 if ranks == 1 else "")
    (folder / "train.py").write_text(opening + "\n".join(lines).replace("sp=2", f"sp={ranks}"))
    succeed([sys.executable, "train.py"] if ranks == 1 else torchrun(ranks, ["train.py"]), cwd=folder)
    found = load_file(folder / "step")
    (folder / "step").unlink()
    return found.pop("loss"), found


@pytest.mark.long
def test_smollm2_on_two_and_three_ranks_equals_its_unsplit_self_in_six_added_lines(tmp_path):
    expected_loss, expected = first_step(tmp_path, 1)
    for ranks in (2, 3):
        loss, grads = first_step(tmp_path, ranks)
        worst = max(error(grads[name], expected[name]) for name in expected)
        print(f"{ranks} ranks: loss {abs(loss / expected_loss - 1):.1e}, worst of {len(grads)} gradients {worst:.1e}")
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_close(grads, expected)
