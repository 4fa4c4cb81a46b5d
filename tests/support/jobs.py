"""Training tasks for the rank pool. This module must stay light: every rank imports it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import xsp
from xsp.config.load import load
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.layout.hardware import CPU
from xsp.run.trainable import TrainableModel
from xsp.train.balance.balancer import StepDocuments
from xsp.train.trainer import Trainer


class Result(NamedTuple):
    loss: float
    grad_norm: float
    grads: dict

    @classmethod
    def of(cls, loss, grads):
        return cls(loss, np.sqrt(sum(np.sum(grad.astype(np.float64) ** 2) for grad in grads.values())), grads)


def documents(*lengths, seed=0, vocabulary=96):
    generator = np.random.default_rng(seed)
    return [{"input_ids": generator.integers(0, vocabulary, length).tolist()} for length in lengths]


def targets_at(document, positions):
    """The document with labels only on the tokens at `positions`."""
    ids = document["input_ids"]
    return {"input_ids": ids, "labels": [token if n in positions else -100 for n, token in enumerate(ids)]}


def trainer_of(mesh, folder, settings=()):
    config = load([f"model.path={folder}", "data.path=unused", "train.dtype=float32", *settings])
    trainable = TrainableModel.of(config)
    stored = PretrainedWeights(trainable.source, trainable.model) if config.model.init == "pretrained" else None
    return Trainer(trainable.model, mesh, config, config.train.dtype, stored, trainable.adapter)


def micro_batches(mesh, step):
    """`step` has, for each dp rank, the documents of each micro-batch. Gives this rank's packs and all targets."""
    packs = [[xsp.pack(batch) for batch in batches] for batches in step]
    return packs[mesh.index("dp")], sum(pack.target_count for own in packs for pack in own)


FAST_NETWORK = replace(CPU, flops=1e6, latency=1e-9)
"""With these speeds, even the documents of a tiny model are worth a wider sp group."""


def balanced(trainer, rounds):
    """`rounds` has each dp rank's pack for each micro-batch. Gives this rank's packs under `parallel.balance`."""
    step = StepDocuments.of(rounds, max(len(pack) for packs in rounds for pack in packs))
    return replace(trainer.balancer, hardware=FAST_NETWORK).micro_batches(step, trainer.mesh.rank)


def as_stored(mesh, pieces):
    """This rank's (piece, tensor) pairs as a checkpoint's tensors, with NaN where other ranks hold the values."""
    whole = {}
    for piece, tensor in pieces:
        values = mesh.ops.to_numpy(tensor).reshape(len(piece.checkpoint_slices), -1)
        for (name, shape, box), flat in zip(piece.checkpoint_slices, values, strict=True):
            place = whole.setdefault(name, np.full(shape, np.nan, np.float32))[box]
            place[...] = flat.reshape(place.shape)
    return whole


def gradients(mesh, folder, step, settings=()):
    trainer = trainer_of(mesh, folder, settings)
    result = trainer.forward_backward(*micro_batches(mesh, step))
    return Result(*result, as_stored(mesh, trainer.gradients()))


def train(mesh, folder, steps, rate, settings=(), export=True):
    """Each step's loss and gradient norm, and on rank 0 the exported weights."""
    trainer = trainer_of(mesh, folder, settings)
    results = [tuple(trainer.step(*micro_batches(mesh, step), rate)) for step in steps]
    return results, dict(trainer.export()) if export else None
