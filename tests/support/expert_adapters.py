"""Adapters with factors for each expert, and a reference for them that needs no PEFT: W + B A inside transformers."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support import reference
from tests.support.jobs import Result

RANK, ALPHA, PREFIX = 3, 5, "base_model.model."


def save(model, folder, modules=".*_proj.*"):
    """As PEFT wrote them with transformers 4. B is not zero."""
    generator, factors = torch.Generator().manual_seed(0), {}
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        if name.endswith(".weight") and re.fullmatch(modules, module := name.removesuffix(".weight")):
            for part, shape in (("A", (RANK, weight.shape[1])), ("B", (weight.shape[0], RANK))):
                factors[f"{PREFIX}{module}.lora_{part}.weight"] = torch.randn(shape, generator=generator) * 0.2
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def factors_of(adapter):
    stored = load_file(adapter / "adapter_model.safetensors")
    return {name.removeprefix(PREFIX): factor.requires_grad_() for name, factor in stored.items()}


def merged(model, factors):
    """The model with the factors added in, and each adapted weight's term."""
    whole, terms = reference.load(model), {}
    weights = reference.unstacked({name: weight.detach().numpy() for name, weight in whole.named_parameters()})
    for module in {name.rsplit(".", 2)[0] for name in factors}:
        term = factors[f"{module}.lora_B.weight"] @ factors[f"{module}.lora_A.weight"] * (ALPHA / RANK)
        weights[f"{module}.weight"] += term.detach().numpy()  # These are views of the model's own tensors.
        terms[f"{module}.weight"] = term
    return whole, terms


def gradients(model, adapter, step):
    whole, terms = merged(model, factors := factors_of(adapter))
    result = reference.gradients_of(whole, step)
    torch.autograd.backward(list(terms.values()), [torch.from_numpy(result.grads[name]) for name in terms])
    grads = {name: factor.grad.numpy() for name, factor in factors.items()}
    return Result.of(result.loss, grads)
