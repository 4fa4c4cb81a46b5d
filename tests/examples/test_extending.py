"""The package in examples/extend, found as if pip had installed it."""

import ast
import os
import re
import sys
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch

from tests.commands.jobs import XSP, read_metrics, succeed, write_records
from tests.conftest import BACKENDS
from tests.support import layouts, reference
from tests.support.equal import assert_close
from tests.support.jobs import documents
from tests.support.layouts import Case
from tests.support.pages import CHECKOUT

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples/extend"
RELEASED = CHECKOUT / "tests/released/examples/extend"
DOCUMENTS = documents(23, 2, 9)
STEPS, RATE, EPS = 3, 1e-2, 1e-4  # With the usual eps, AdamW turns the rounding of small gradients into full steps.


def installed(example, folder):
    """Return the `sys.path` entries for an example: its modules, and a dist-info with its entry points."""
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest installs the second.
    project = toml.loads((example / "pyproject.toml").read_text())["project"]
    info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
    return [str(example), str(folder)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return installed(EXAMPLE, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def model():
    return reference.checkpoint(
        "granite", attention_multiplier=0.2, residual_multiplier=0.6, embedding_multiplier=3.0, logits_scaling=2.0
    )


def train(site, model, folder, backend, *settings, records=DOCUMENTS):
    """Run `xsp train` on two ranks, and return the run folder."""
    write_records(folder / "data.jsonl", records)
    job = [f"model.path={model}", f"data.path={folder / 'data.jsonl'}", "parallel.sp=2", "train.dtype=float32"]
    job += [f"train.steps={STEPS}", f"optim.lr={RATE}", f"optim.eps={EPS}", "optim.schedule=constant", "optim.warmup=0"]
    command = [*XSP, "train", *job, *settings, f"output.dir={folder / 'run'}"]
    assert backend in succeed(command, XSP_BACKEND=backend, PYTHONPATH=os.pathsep.join(site)).stdout
    return folder / "run"


@pytest.fixture(scope="module")
def trained(site, model, tmp_path_factory):
    return {name: train(site, model, tmp_path_factory.mktemp(name), name) for name in ("torch-cpu", "acme")}


def with_site(mesh, site, task, *arguments):
    with mock.patch.object(sys, "path", [*site, *sys.path]):
        return task(mesh, *arguments)


def losses(run_folder):
    return [line["loss"] for line in read_metrics(run_folder)]


def exported(run_folder):
    """Return the exported weights, as transformers loads them."""
    weights = reference.trained(reference.load(run_folder / "final"))
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def test_the_models_loss_and_every_gradient_equal_transformers(ranks, site, model):
    lora = reference.adapter(model)
    options = {("parallel.sp=2",): None, ("parallel.tp=2",): None, ("parallel.pp=2", f"lora.path={lora}"): lora}
    cases = [Case(model, [[DOCUMENTS]], settings) for settings in options]

    def expected(case):
        return reference.gradients(model, [[DOCUMENTS]], lora=options[case.settings])

    layouts.assert_all_equal(partial(ranks, with_site, site), 2, cases, expected)


def test_the_model_trains_as_in_transformers_which_loads_the_export(trained, model):
    results, weights = reference.train(model, [[[DOCUMENTS]]] * STEPS, RATE, eps=EPS)
    assert losses(trained["torch-cpu"]) == pytest.approx([loss for loss, _ in results], rel=1e-5)
    assert_close(exported(trained["torch-cpu"]), weights)


def test_the_objective_has_the_loss_and_the_gradient_norm_of_its_definition(site, model, tmp_path):
    records = [document | {"importance": weight} for document, weight in zip(DOCUMENTS, (1, 3, 0.5), strict=True)]
    run = train(site, model, tmp_path, BACKENDS[-1], "objective={name: focal, gamma: 3}", records=records)
    plain, terms = reference.load(model), []
    for record in records:
        ids = torch.tensor(record["input_ids"])
        log_probs = plain(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        terms.append(-log_probs * (1 - log_probs.exp()) ** 3 * record["importance"])
    (loss := torch.cat(terms).mean()).backward()
    norm, first = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1), read_metrics(run)[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert first["cross_entropy"] == pytest.approx(reference.backward(plain, DOCUMENTS), rel=1e-5)


@pytest.mark.long
def test_the_backend_passes_the_conformance_suite(site):
    done = succeed([sys.executable, "-m", "xsp.testing"], XSP_BACKEND="acme", PYTHONPATH=os.pathsep.join(site))
    assert done.stdout.startswith("acme on 2 ranks passes all")


def test_the_backend_trains_as_torch_cpu_does(trained):
    assert losses(trained["acme"]) == pytest.approx(losses(trained["torch-cpu"]), rel=1e-5)
    assert_close(exported(trained["acme"]), exported(trained["torch-cpu"]))


def test_the_released_model_and_backend_still_train_as_transformers_does(tmp_path):
    model = reference.checkpoint("glm4", pad_token_id=3, eos_token_id=4)
    run = train(installed(RELEASED, tmp_path), model, tmp_path, "acme")
    results, weights = reference.train(model, [[[DOCUMENTS]]] * STEPS, RATE, eps=EPS)
    assert losses(run) == pytest.approx([loss for loss, _ in results], rel=1e-5)
    assert_close(exported(run), weights)


def test_a_plugin_keeps_priority_over_a_family_that_was_built_in_later(tmp_path):
    code = "from xsp.families import FAMILIES; print(FAMILIES.load('glm4').__module__)"
    done = succeed([sys.executable, "-c", code], PYTHONPATH=os.pathsep.join(installed(RELEASED, tmp_path)))
    assert done.stdout.split() == ["new_model"]


def test_the_manuals_names_exist_and_the_examples_use_no_others():
    rows = re.findall(r"^\| `(xsp[\w.]+)` \| (.+?) \|", (CHECKOUT / "docs/extending.md").read_text(), re.MULTILINE)
    offered = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert not [(module, name) for module, name in offered if not hasattr(import_module(module), name)]
    nodes = [node for file in EXAMPLE.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("xsp")]
    assert {(node.module, alias.name) for node in imports for alias in node.names} <= offered
