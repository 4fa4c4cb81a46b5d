"""The steps that a parity run trains on, and the hashes that show whether two records are of the same job."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from xsp.data.sampler import BatchSampler
from xsp.errors import InputError
from xsp.hub.digest import INCIDENTAL
from xsp.run.job import Job
from xsp.tools.parity.probe_points import STEPS

_CAUSES = {
    "model": "the model's config (config.json and model.overrides)",
    "lora": "LoRA (lora.rank, alpha, targets and dropout, whose masks depend on train.seed)",
    "trained": "the weights that are trained (model.freeze and lora.also_train)",
    "moe": "MoE load balancing (moe.*)",
    "objective": "the objective (objective.*, and the weights of a teacher and its student)",
    "packs": "the packs (the data, data.*, train.seed, and train.global_batch, whose default depends on dp)",
    "optimizer": "the optimizer (optim.lr, betas, eps, clip and weight_decay)",
}


def chosen_steps(job: Job) -> tuple[BatchSampler, list[int]]:
    """Return the job's first steps that have targets, and a sampler that runs long enough to contain them."""
    order = replace(job.sampler, steps=STEPS * job.sampler.steps_per_epoch)
    useful = (step for step in range(1, order.steps + 1) if job.dataset.target_counts[order.packs(step)].any())
    return order, list(islice(useful, STEPS))


def hashes(job: Job) -> dict[str, str]:
    """Hash the inputs that determine the result. Paths, the layout and activation checkpointing are not among them."""
    order, steps = chosen_steps(job)
    packs = hashlib.sha256()
    for step in steps:
        for pack in (job.dataset[number] for number in order.packs(step)):
            for values in (pack.cu_seqlens, pack.input_ids, pack.targets):
                packs.update(values.astype("<i8").tobytes())
            for name in sorted(pack.extras):
                packs.update(pack.extras[name].astype("<f4").tobytes())
        packs.update(b"step")
    optim = job.config.optim
    lora, moe = job.config.lora, job.config.moe.model_dump(exclude_defaults=True)
    dropout = [lora.dropout, job.config.train.seed] if lora.dropout else None
    # These are hashed only when they are in use, so that records from before these features still match.
    optional: dict[str, Any] = {
        "lora": lora.rank and [lora.rank, lora.alpha, dropout, job.base_model.model.adapted],
        "moe": moe,
    }
    if (objective := job.config.objective.model_dump()) != {"name": "sft"}:
        optional["objective"] = objective | {"teacher": objective.get("teacher") and job.model_digest}
    if lora.also_train or job.config.model.freeze:
        optional["trained"] = sorted(job.base_model.model.trained_shapes)
    return {name: _hash(value) for name, value in optional.items() if value} | {
        "model": _hash(_essential(job.base_model.settings.values)),
        "packs": packs.hexdigest(),
        "optimizer": _hash([optim.lr, optim.betas, optim.eps, optim.clip, optim.weight_decay]),
    }


def require_same_inputs(a: dict[str, str], b: dict[str, str], what: str) -> None:
    """Raise an InputError that lists the inputs whose hashes differ, if there are any."""
    if causes := [_CAUSES.get(key, key) for key in a | b if a.get(key) != b.get(key)]:
        raise InputError(
            "\n".join([f"{what} are not the same job. They differ in:", *(f"- {cause}" for cause in causes)])
        )


def _essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model config without the keys that do not affect training."""
    kept = {key: value for key, value in settings.items() if key not in INCIDENTAL}
    return kept | ({"text_config": _essential(text)} if isinstance(text := kept.get("text_config"), dict) else {})


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
