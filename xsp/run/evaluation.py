"""The evaluation loop, which computes the objective's loss and metrics on the validation data."""

from dataclasses import replace

from xsp.data.dataset import PackedDataset
from xsp.data.sampler import BatchSampler
from xsp.run.batches import Batches
from xsp.train.trainer import Trainer


def eval_sampler(dataset: PackedDataset, training: BatchSampler) -> BatchSampler:
    """Return a sampler for one pass over `dataset`, in order, with the batch sizes of training."""
    sampler = replace(training, pack_count=len(dataset), seed=None)
    return replace(sampler, steps=sampler.steps_per_epoch)


def evaluate(trainer: Trainer, dataset: PackedDataset, training: BatchSampler) -> dict[str, float]:
    """Return the means over all of `dataset`, as `eval_loss` and `eval_<metric>`."""
    steps = Batches(dataset, eval_sampler(dataset, training))
    batches = [
        trainer.evaluate(steps.micro_batches(step, trainer.balancer, trainer.mesh.rank), steps.targets(step))
        for step in range(1, steps.sampler.steps + 1)
    ]
    denominator = sum(batch.denominator for batch in batches) or 1.0
    return {f"eval_{name}": sum(batch.sums[name] for batch in batches) / denominator for name in batches[0].sums}
