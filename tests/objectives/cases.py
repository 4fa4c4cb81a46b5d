"""Records for each objective, and the task that takes a step on them. This module must stay light for the ranks."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import xsp
from tests.support import jobs, layouts

VOCABULARY, TOP_K = 96, 4
_random = np.random.default_rng(0)


def _ids(count):
    return _random.integers(1, VOCABULARY, count).tolist()


def _pair(*lengths):
    return dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), map(_ids, lengths), strict=True))


def _rollout(prompt, completion, advantage):
    old, reference = _random.normal(-4.9, 0.5, (2, completion)).tolist()
    fields = {"advantage": advantage, "old_log_probs": old, "ref_log_probs": reference}
    return {"prompt_ids": _ids(prompt), "completion_ids": _ids(completion), **fields}


def _labelled(prompt, completion):
    ids = _ids(prompt + completion)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def _with_top_k(record):
    targets = sum(label != -100 for label in record["labels"])
    ids = [_random.permutation(VOCABULARY)[:TOP_K].tolist() for _ in range(targets)]
    log_probs = np.log(_random.dirichlet(np.ones(TOP_K + 1), targets)[:, :TOP_K])
    return record | {"teacher_ids": ids, "teacher_log_probs": log_probs.tolist()}


# The first two pairs fill one pack. At sp 3 the first lies on rank 0, and the answers of the second span all ranks.
PAIRS = [_pair(2, 2, 3), _pair(3, 42, 38), _pair(9, 1, 6)]
REFERENCE = [-11.0, -13.0, -215.0, -190.0, -6.0, -29.0]
MARGINS = [pair | {"margin": margin} for pair, margin in zip(PAIRS, (0.5, 0.0, 2.0), strict=True)]
ROLLOUTS = [_rollout(2, 3, 1.5), _rollout(3, 80, -0.7), _rollout(9, 7, 0.4), _rollout(4, 2, -1.0), _rollout(3, 2, 0.0)]
ROLLOUTS[2]["completion_mask"] = [1, 1, 0, 0, 1, 1, 1]
TOKEN_ADVANTAGES = [r | {"advantage": _random.normal(size=len(r["completion_ids"])).tolist()} for r in ROLLOUTS]
LABELLED = [_labelled(2, 3), _labelled(3, 80), _labelled(9, 7)]
WEIGHTED = [r | {"loss_weights": _random.choice([0, 0.5, 1, 3], len(r["labels"])).tolist()} for r in LABELLED[:2]]
WEIGHTED.append(LABELLED[2])
STORED = [_with_top_k(record) for record in LABELLED]


class Variant(NamedTuple):
    records: list
    objective: dict


VARIANTS = {
    "sft": Variant(WEIGHTED, {"name": "sft"}),
    "dpo": Variant(PAIRS, {"name": "dpo", "beta": 0.2}),
    "dpo+sft": Variant(PAIRS, {"name": "dpo", "sft_weight": 0.3}),
    "ipo": Variant(PAIRS, {"name": "dpo", "loss": "ipo"}),
    "sigmoid_norm": Variant(PAIRS, {"name": "dpo", "loss": "sigmoid_norm", "beta": 2.0}),
    "simpo": Variant(PAIRS, {"name": "dpo", "loss": "simpo", "beta": 2.0, "simpo_gamma": 0.7}),
    "reward": Variant(MARGINS, {"name": "reward", "center_weight": 0.01}),
    "grpo": Variant(ROLLOUTS, {"name": "policy", "kl_weight": 0.1, "clip_high": 0.28}),
    "ppo": Variant(TOKEN_ADVANTAGES, {"name": "policy", "loss": "ppo"}),
    "gspo": Variant(ROLLOUTS, {"name": "policy", "loss": "gspo", "kl_weight": 0.1}),
    "forward_kl": Variant(LABELLED, {"name": "distill", "temperature": 2.0, "sft_weight": 0.2}),
    "reverse_kl": Variant(LABELLED, {"name": "distill", "loss": "reverse_kl"}),
    "jsd": Variant(LABELLED, {"name": "distill", "loss": "jsd", "jsd_beta": 0.3, "temperature": 0.8}),
    "top_k": Variant(STORED, {"name": "distill", "top_k": TOP_K}),
    "top_k_jsd": Variant(STORED, {"name": "distill", "top_k": TOP_K, "loss": "jsd", "temperature": 1.5}),
}


def trainer_on(mesh, config, *overrides):
    """An `xsp.Trainer` on ranks that are connected already."""
    with mock.patch(
        "xsp.run.driven.join", lambda dims_for, **_: layouts.reconnected(mesh, dims_for(mesh.dims.world), _made(mesh))
    ):
        return xsp.Trainer({"train.dtype": "float32", "data.seq_len": 100} | config, *overrides)


_GROUPS = {}


def _made(mesh):
    return _GROUPS.setdefault(mesh.transport, {})


def first_steps(mesh, cases):
    """For each (variant, config, overrides), the first step's metrics and this rank's gradients."""
    found = []
    for name, config, overrides in cases:
        trainer = trainer_on(mesh, config, *overrides)
        inner = trainer._trainer
        inner.balancer = replace(inner.balancer, hardware=jobs.FAST_NETWORK)
        with mock.patch.object(inner, "update"):
            metrics = trainer.step(
                VARIANTS[name].records, ref_log_probs=REFERENCE if inner.objective.uses_reference else None
            )
        found.append((metrics, jobs.as_stored(inner.mesh, inner.gradients())))
    return found


def drive(mesh, config, layout, folder):
    """Score, step, score again, stream and save. Then step with this trainer, and with one resumed under dp 2."""
    trainer = trainer_on(mesh, config, layout)
    before = trainer.log_probs(ROLLOUTS)
    trainer.step(ROLLOUTS)
    after, weights = trainer.log_probs(ROLLOUTS), dict(trainer.weights())
    trainer.export(folder / "export")
    resume = f"train.resume={trainer.save(folder / 'saved')}"
    steps = [[each.step(ROLLOUTS) for _ in range(2)][1] for each in (trainer, trainer_on(mesh, config, resume))]
    return before, after, weights, steps
