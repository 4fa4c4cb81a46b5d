"""Validation of a job's arguments for `xsp check` and `xsp plan`, which collects all errors and not only the first."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

from xsp.comm.mesh import Channel, standard_groups
from xsp.config.load import load_leniently
from xsp.config.schema import Config, ParallelConfig
from xsp.data.dataset import PackedDataset
from xsp.data.prepare import PreparedData
from xsp.data.sampler import BatchSampler
from xsp.data.sources import absent
from xsp.errors import InputError
from xsp.hub.source import ModelSource
from xsp.io.cache import expanded
from xsp.layout.dims import ParallelDims
from xsp.layout.pack import Pack, pack
from xsp.layout.shard import even_split
from xsp.nn.model import Model
from xsp.objectives.registry import objective_of
from xsp.run.batches import Batches
from xsp.run.data import DataPreparer, eval_config, with_validation
from xsp.run.job import check_profile, dims_of
from xsp.run.run_dir import unwritable
from xsp.run.trainable import TrainableModel
from xsp.tools.check.overhead import Overhead
from xsp.tools.check.target import Target
from xsp.tools.dryrun import DryRun, MicrobatchWithPeers, PeakMemory
from xsp.train.balance.assignment import Round, StepWork, share_of
from xsp.train.balance.balancer import Balancer, StepDocuments, is_balanced
from xsp.train.moe_balance import check_balance
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.schedules import Schedule
from xsp.train.trainer import check_teacher

T = TypeVar("T")
_ABSENT = "absent"
_SAMPLED_DOCUMENTS = 50_000


@dataclass(frozen=True)
class CheckRequest:
    """A validated job that is ready for a dry run."""

    config: Config
    dims: ParallelDims
    source: ModelSource
    model: Model
    target: Target
    dtype: str
    dataset: PackedDataset | None
    """None if there is no data. Every pack is then assumed to be one document of `data.seq_len` tokens."""
    sampled_steps: int = 200
    """The most steps on which the balance is estimated."""

    @cached_property
    def sampler(self) -> BatchSampler:
        """The job's batch sampler. Without data, an epoch is assumed to be one full step."""
        if self.dataset:
            return BatchSampler.of(self.config, len(self.dataset), self.dims.dp)
        return BatchSampler.of(self.config, BatchSampler.of(self.config, 1, self.dims.dp).global_batch, self.dims.dp)

    @cached_property
    def overhead(self) -> Overhead:
        """The estimated memory that a rank needs besides its tensors."""
        dims, target = self.dims, self.target
        groups = [*standard_groups(dims), *ZeroConfig.of(self.config.parallel, dims).groups(self.model, dims)]
        groups += [(Channel.ACTIVATIONS, dims.sp_group(degree)) for degree in self.sp_degrees]
        return target.overhead.estimate(dims, groups, target.hardware.devices_per_node)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that each rank runs in a full step."""
        return -(-self.sampler.global_batch // (self.dims.dp * self.sampler.micro_batch))

    @property
    def schedule(self) -> Schedule:
        """The pipeline schedule of a full step."""
        return Schedule.of(self.dims, self.micro_batches)

    @cached_property
    def balancer(self) -> Balancer:
        return Balancer(self.model, self.config, self.dims, self.dtype, self.target.hardware)

    def documents(self, step: int) -> StepDocuments:
        if self.dataset:
            return Batches(self.dataset, self.sampler).documents(step)
        counts = [[len(packs) * len(self._full_lengths) for packs in own] for own in self.sampler.rounds(step)]
        lengths = np.resize(self._full_lengths, sum(map(sum, counts)))
        budget = sum(self._full_lengths) * self.sampler.micro_batch
        return StepDocuments(lengths, lengths - 1.0, counts, budget, lambda own: _placeholder(lengths[own]))

    @cached_property
    def dealt_steps(self) -> list[tuple[StepWork, list[Round]]]:
        """The work and the assignment of some steps that are evenly spread over the first epoch."""
        steps = min(self.sampler.steps, self.sampler.steps_per_epoch)
        sample = min(steps, self.sampled_steps, max(_SAMPLED_DOCUMENTS // len(self.documents(1).lengths), 4))
        found = (self.documents(1 + number * steps // sample) for number in range(sample))
        return [(self.balancer.work(documents), self.balancer.rounds(documents)) for documents in found]

    @cached_property
    def sp_degrees(self) -> list[int]:
        """The sizes of the sp groups in `dealt_steps`."""
        if not is_balanced(self.config, self.dims):
            return [self.dims.sp]
        return sorted({share.degree for _, rounds in self.dealt_steps for shares in rounds for share in shares})

    def packs(self, ranks: Iterable[int], step: int = 1, limit: int | None = None) -> dict[int, list[Pack]]:
        """Return the first `limit` micro-batches of each of the `ranks` in `step`."""
        documents, dims = self.documents(step), self.dims
        rounds = self.balancer.rounds(documents)[:limit]
        tokens = self.balancer.work(documents).tokens

        @cache  # The ranks of a group share its pack. A copy for each would take gigabytes for long sequences.
        def micro_batch(number: int, first: int) -> Pack:
            own = self.balancer.read(documents, share_of(rounds[number], first))
            return MicrobatchWithPeers(**vars(own), tokens_of=cache(partial(_tokens_of, dims, rounds[number], tokens)))

        return {
            rank: [micro_batch(n, share_of(shares, dims.position(rank)).first) for n, shares in enumerate(rounds)]
            for rank in ranks
        }

    @property
    def _full_lengths(self) -> list[int]:
        """The lengths of the documents in a pack of one example."""
        size = objective_of(self.config.objective).group_size
        return [max(len(part), 1) for (part,) in even_split(self.config.data.seq_len, size)]

    def largest_micro_batch(self) -> Pack:
        """Return the worst case for memory: a micro-batch of copies of the longest pack, with no label ignored."""
        dataset = self.dataset
        lengths = np.diff(dataset[int(dataset.token_counts.argmax())].cu_seqlens) if dataset else self._full_lengths
        return Pack.join([_placeholder(lengths)] * self.sampler.micro_batch)

    def dry_run(self, rank: int) -> DryRun:
        """Return a dry run of `rank` that has not been run yet."""
        return DryRun.of(self.target.meta_backend(), self.dims, rank)


def _tokens_of(dims: ParallelDims, shares: Round, tokens: Sequence[int], rank: int) -> int:
    """Return the number of tokens that the tp group of `rank` holds in a round."""
    _, degree, examples = share_of(shares, dims.position(rank))
    (own,) = even_split(sum(tokens[n] for n in examples), degree)[dims.with_sp(degree).index("sp", rank)]
    return len(own)


def _placeholder(lengths: Iterable[int]) -> Pack:
    return pack({"input_ids": np.zeros(length, np.int64)} for length in lengths)


@dataclass
class Findings:
    """The problems, warnings and peak memory that have been found so far. Only problems fail a command."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    peak: PeakMemory | None = None
    """The highest peak of any dry run. With the job's overhead, it decides whether the job fits."""
    host: int = 0
    """The most host memory that a rank needs for offloaded tensors and for the copy that an async save writes."""
    too_large: bool = False
    """Whether the job exceeds the device's memory. If so, that is the last of `problems`."""

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Return the result of `work`. If it raises InputError, record the problems and return None."""
        try:
            return work()
        except InputError as error:
            self.problems += [problem for problem in error.problems if problem not in self.problems]
            return None


def validate(
    arguments: Sequence[str], world: int | None, target_name: str | None, found: Findings
) -> CheckRequest | None:
    """Validate the config, layout, model and data, and return the job, or None if `found` has any problem.

    Each part is checked even if another has failed, so that the user sees all errors at once.
    """
    if find_spec("torch") is None:
        found.problems.append("A dry run needs torch; a CPU build is enough. Install xsp with its extra 'torch'.")
        return None
    loaded = found.attempt(partial(load_leniently, arguments, found.problems, {"data.path": _ABSENT}))
    target = found.attempt(partial(Target.named, target_name))
    if not loaded:
        return None
    config, notes = loaded
    found.warnings += notes
    dtype = target and found.attempt(partial(_dtype, config, target))
    world = config.parallel.ranks(world)
    dims = found.attempt(partial(dims_of, config.parallel, world))
    trainable = found.attempt(partial(TrainableModel.of, config))
    if dims:
        found.attempt(partial(ZeroConfig.of, config.parallel, dims))
    if not trainable:
        return None
    config, source, model = trainable.config, trainable.source, trainable.model
    found.warnings += trainable.warnings
    for degrees in [dims] if dims else _single_axis_layouts(config):
        found.attempt(partial(model.check, degrees))
        found.attempt(partial(check_teacher, config, model, degrees))
    if suggestion := _valid_degrees(config.parallel, world, model):
        found.problems[-1] += f"\n{suggestion}"
    found.attempt(partial(check_balance, config.moe, model))
    if reason := unwritable(expanded(config.output.dir)):
        found.warnings.append(f"On this machine, {reason}")
    dataset = _dataset(DataPreparer(config, source, model), found)
    if found.problems or not (dims and target and dtype):
        return None
    request = CheckRequest(config, dims, source, model, _with_node_size(target, dims), dtype, dataset)
    steps = request.sampler.steps if dataset or config.train.steps else max(config.profile.steps, default=1)
    found.attempt(partial(check_profile, config.profile, steps, dims.world))
    return None if found.problems else request


def _dtype(config: Config, target: Target) -> str:
    return replace(target.meta_backend(), name=target.backend).choose_dtype(config.train.dtype)


def _single_axis_layouts(config: Config) -> list[ParallelDims]:
    """Return one layout per degree, so that degrees that conflict with each other are still checked for the model."""
    parallel = config.parallel
    is_list = isinstance(parallel.pp_layers, tuple)
    layers = parallel.pp_layers if is_list and len(parallel.pp_layers) == parallel.pp else None
    return [
        ParallelDims(tp=parallel.tp),
        ParallelDims(dp=parallel.ep, ep=parallel.ep),
        ParallelDims(pp=parallel.pp, pp_layers=layers),
    ]


def _dataset(preparer: DataPreparer, found: Findings) -> PackedDataset | None:
    """Return the training data if it exists, and record the problems and warnings of all data."""
    training, validation = (found.attempt(partial(read, preparer, found)) for read in (_training, _validation))
    if data := with_validation(training, validation) if training else validation:
        found.warnings += data.warnings
    return training.dataset if training else None


def _training(preparer: DataPreparer, found: Findings) -> PreparedData | None:
    data = preparer.config.data
    if data.path != _ABSENT and not absent(data):
        return preparer.training()
    example = "pair" if preparer.objective.pairs else "document"
    cause = "data.path is not set" if data.path == _ABSENT else f"There is no data at {' or '.join(absent(data))}"
    found.warnings.append(f"{cause}, so the dry run assumes full packs of one {example} with {data.seq_len:,} tokens.")
    if data.seq_len > (positions := preparer.positions or data.seq_len):
        found.warnings.append(
            f"data.seq_len is {data.seq_len:,}, more than the model's context length of {positions:,}."
        )
    return None


def _validation(preparer: DataPreparer, found: Findings) -> PreparedData | None:
    data = eval_config(preparer.config)
    if data and (missing := absent(data)):
        found.warnings.append(f"There is no data at {' or '.join(missing)}, so data.eval_path is not checked.")
        return None
    return preparer.validation()


def _with_node_size(target: Target, dims: ParallelDims) -> Target:
    """Return `target` with its node size limited to the job's ranks, as in a real run."""
    devices = min(dims.world, target.hardware.devices_per_node)
    return replace(target, hardware=replace(target.hardware, devices_per_node=devices))


def _valid_degrees(parallel: ParallelConfig, world: int | None, model: Model) -> str:
    """Return a sentence that lists the changes of a single parallel degree that make the layout valid, if any."""
    free = parallel.model_copy(update={"dp": "auto"}) if world else parallel
    ranks = world or (parallel.dp != "auto" and parallel.dp * parallel.sp)
    if not ranks or _is_valid(free, world, model):
        return ""
    changes = []
    # If the number of ranks is not fixed, only ep has to divide another degree.
    for axis in ("sp", "tp", "pp", "ep") if world else ("ep",):
        tried = (n for n in range(1, ranks + 1) if ranks % n == 0)
        if fits := [str(n) for n in tried if _is_valid(free.model_copy(update={axis: n}), world, model)]:
            changes.append(f"{axis} can be {', '.join(fits)}")
    auto = ", with dp left to auto" * (free.dp != parallel.dp)
    lead = f"For a layout that is valid for both the number of ranks and the model{auto}"
    return f"{lead}, {'; or '.join(changes)}." if changes else ""


def _is_valid(parallel: ParallelConfig, world: int | None, model: Model) -> bool:
    try:
        model.check(dims_of(parallel, world))
    except InputError:
        return False
    return True
