"""The text that `xsp plan` prints: the answer first, then one section per topic."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from xsp.formatting import abridged, aligned, counted, size_text
from xsp.sequence.planner.plan import Tile
from xsp.tools.check import report
from xsp.tools.check.request import CheckRequest
from xsp.tools.check.target import USABLE_FRACTION
from xsp.tools.plan.explanation import AttentionSplit, ExplainedJob, Explanation
from xsp.tools.plan.layouts import memory_budget
from xsp.tools.plan.max_length import sharded_state_bytes
from xsp.tools.plan.search import Ranking

_WIDTH, _INDENT = 120, 9
_MAX_ROWS, _MAX_TILES = 16, 3
_CONTENTS = {
    "dp": "weights and gradients, across dp x sp",
    "sp": "attention inputs and outputs",
    "tp": "activations",
    "pp": "activations between stages, and gradients of tied weights",
    "ep": "tokens to and from their experts",
    "world": "the loss and the gradient norm",
}


def job_report(job: ExplainedJob) -> str:
    """Return the report on one layout, which starts with whether the job fits."""
    return report.paragraphs(_failure(job), _wrapped(_fit(job)), *_details(job))


def search_report(given: ExplainedJob, ranking: Ranking, best: ExplainedJob | None) -> str:
    """Return the report of --search: the best layouts and the details of the winner, or the remedy if none fits."""
    request = given.request
    if not ranking.layouts:
        answer = nothing_fits(request, ranking)
    else:
        winner = f": {report.layout_text(best.request)}" if best else " is the first in the table"
        answer = [f"The best layout{winner}.", "To use it, add these arguments:", f"  {ranking.layouts[0].settings}"]
    if best:
        rest = [_wrapped(["The rest of this report describes the best layout.", *_fit(best)]), *_details(best)]
    else:
        rest = [report.bullet_list("warning", given.found.warnings)]
    return report.paragraphs(
        _failure(given) if ranking.layouts else [],
        _wrapped(answer),
        _section("Ranking", _ranking(request, ranking)),
        _section("Longest", _longest(ranking)),
        _section("As given", _given(given)),
        *rest,
    )


def nothing_fits(request: CheckRequest, ranking: Ranking) -> list[str]:
    """Return the sentences that say that the search found no layout, and name the nearest remedy."""
    world, seq_len = request.dims.world, request.config.data.seq_len
    answer = f"No layout was found that fits on {world:,} x {request.target.name.upper()}."
    alternative = "." if request.config.lora.rank else ", or train with LoRA (lora.rank)."
    if (longest := ranking.longest) and longest.tokens < seq_len:
        remedy = f"Reduce data.seq_len from {seq_len:,} to about {longest.tokens:,}, or use more ranks{alternative}"
    elif longest:
        remedy = f"Reduce the batch to one pack per step, or use more ranks{alternative}"
    elif not memory_budget(request):
        remedy = f"The communicators' buffers alone would fill the device. Reduce {request.target.overhead.variable}."
    elif (state := sharded_state_bytes(request)) > memory_budget(request):
        remedy = (
            f"Even with ZeRO-3, the weights, gradients and optimizer state alone need {size_text(state)} per rank. "
            f"Use at least {math.ceil(world * state / memory_budget(request)):,} ranks{alternative}"
        )
    else:
        remedy = f"A shorter data.seq_len is unlikely to be enough. Use more ranks{alternative}"
    return [answer, remedy]


def _failure(job: ExplainedJob) -> list[str]:
    """Return the verdict of `xsp check` if the job has a problem other than its size."""
    return [report.verdict(job.found)] if len(job.found.problems) > job.found.too_large else []


def _fit(job: ExplainedJob) -> Iterator[str]:
    target, peak = job.request.target, job.peak
    memory = report.peak_text(target, peak.total)
    if not target.memory:
        yield f"Peak memory is {memory}. Pass --target to see whether the job fits on a device."
        return
    total, overhead = job.request.overhead.total(peak.total), report.overhead_text(job.request, peak.total)
    if total > target.memory:
        yield f"The job does not fit: peak memory is {memory}."
        yield overhead
        yield f"{report.memory_advice(job.request, peak)} {report.SEARCH_HINT}"
    elif total > target.memory * USABLE_FRACTION:
        yield f"The job may not fit: peak memory is {memory}."
        yield f"{overhead} The driver and the framework need memory too."
    else:
        yield f"The job fits: peak memory is {memory}."
        yield overhead


def _ranking(request: CheckRequest, ranking: Ranking) -> Iterator[str]:
    if ranking.layouts:
        yield (
            f"These are the fastest layouts that use at most {USABLE_FRACTION:.0%} of the "
            f"{request.target.name.upper()}'s memory, with communicators' buffers and allocator slack. All figures "
            "are estimates."
        )
        rows = [
            (_seconds(layout.estimated_seconds), size_text(layout.estimated_memory), layout.settings)
            for layout in ranking.layouts
        ]
        yield from _table([("step time", "tensors", "arguments"), *rows])
    if ranking.untried:
        yield (
            f"The search skipped the {ranking.untried:,} least promising of {ranking.meshes:,} combinations of "
            "parallel degrees."
        )


def _longest(ranking: Ranking) -> Iterator[str]:
    if longest := ranking.longest:
        yield (
            f"The longest sequence that fits has {'at least' if longest.at_least else 'about'} {longest.tokens:,} "
            f"tokens, and needs about {size_text(longest.estimated_memory)} per rank:"
        )
        yield f"  {longest.settings}"


def _given(given: ExplainedJob) -> Iterator[str]:
    yield report.layout_text(given.request)
    yield next(_fit(given))


def _details(job: ExplainedJob) -> list[list[str]]:
    topics = {
        "Steps": _steps,
        "Warm-up": _warmup,
        "Data": _data,
        "Masking": _isolation,
        "Split": _split,
        "Compute": _compute,
        "Traffic": _traffic,
        "Balance": _balance,
        "Bubble": _bubble,
    }
    return [
        report.summary(job.request),
        _section("Memory", _memory(job)),
        *(_section(title, topic(job.request, job.explanation)) for title, topic in topics.items()),
        report.bullet_list("warning", job.found.warnings),
    ]


def _memory(job: ExplainedJob) -> Iterator[str]:
    memory, step = job.explanation.memory, job.explanation.traffic.step
    yield f"The peak of step {step}, on the rank of each pipeline stage that needs the most memory:"
    rows = [
        (str(peak.stage), str(peak.rank), *map(size_text, (*peak.kinds.values(), peak.total)), peak.place)
        for peak in memory.stages
    ]
    yield from _table([("stage", "rank", *memory.stages[0].kinds, "total", "peak is at"), *rows])
    if job.peak.total > memory.peak:
        yield f"A step with the longest pack of the data needs {size_text(job.peak.total)}."
    if host := job.found.host:
        ranks = job.request.target.hardware.devices_per_node
        node = f", or up to {size_text(host * ranks)} for the {ranks} ranks of a node" * (ranks > 1)
        yield f"For offloading and async saves, a rank also needs {size_text(host)} of host memory{node}."


def _steps(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    sampler, train, steps, dims = request.sampler, request.config.train, explanation.steps, request.dims
    batch = sampler.global_batch
    if train.global_batch == "auto":
        yield f"A step has dp x train.micro_batch = {dims.dp} x {sampler.micro_batch} = {counted(batch, 'pack')}."
        if dims.world > dims.dp:
            yield (
                f"The {dims.world // dims.dp} ranks of sp x tp x pp work on the same packs, so they do not make the "
                "batch larger."
            )
    else:
        yield f"A step has train.global_batch = {counted(batch, 'pack')}, whatever the layout."
    if steps.steps_per_epoch:
        remainder = sampler.pack_count % batch
        last = f" The last step has only {counted(remainder, 'pack')}." if remainder else ""
        formula = f"ceil({counted(sampler.pack_count, 'pack')} / {batch:,})"
        yield f"An epoch has {formula} = {counted(steps.steps_per_epoch, 'step')}.{last}"
    else:
        tokens = batch * request.config.data.seq_len
        yield f"An epoch has ceil(packs / {batch:,}) steps, which is about one step per {tokens:,} tokens of data."
    if train.steps:
        epochs = f", which is {train.steps / steps.steps_per_epoch:.3g} epochs" if steps.steps_per_epoch else ""
        yield f"The run has train.steps = {counted(train.steps, 'step')}{epochs}."
    elif steps.steps:
        formula = f"{counted(train.epochs, 'epoch')} x {counted(steps.steps_per_epoch or 0, 'step')}"
        yield f"The run has {formula} = {counted(steps.steps, 'step')}."
    else:
        yield f"The run has train.epochs = {counted(train.epochs, 'epoch')}."


def _warmup(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    optim, steps, warmup = request.config.optim, explanation.steps.steps, explanation.steps.warmup_steps
    then = "stays constant" if optim.schedule == "constant" else f"decays towards {optim.min_lr:g} ({optim.schedule})"
    if warmup is None:
        yield f"The learning rate reaches {optim.lr:g} at step ceil({optim.warmup:g} x steps), and then {then}."
    elif not warmup:
        yield f"There is no warm-up. The learning rate starts at {optim.lr:g} and {then}."
    elif steps and warmup > steps:
        yield (
            f"The run ends before the warm-up of optim.warmup = {warmup:,} steps does, so the learning rate reaches "
            f"only {optim.lr * steps / warmup:.3g}."
        )
    else:
        formula = f"ceil({optim.warmup:g} x {steps:,})" if optim.warmup < 1 else "optim.warmup"
        yield f"The learning rate reaches {optim.lr:g} at step {formula} = {warmup:,}, and then {then}."


def _data(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    if data := explanation.data:
        yield f"{data.summary}."
        yield f"The packs leave {data.unfilled:.1%} of data.seq_len unused. They are not padded, so this costs nothing."
    else:
        yield (
            "Without data, the number of packs cannot be known. Each pack (packed sequence) is assumed to be one "
            f"document of {request.config.data.seq_len:,} tokens."
        )


def _isolation(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    if request.config.data.isolate_documents:
        yield "data.isolate_documents is true: a token attends only to its own document, and positions restart in each."
        yield "With false, a token would attend to all earlier tokens of its pack."
    else:
        yield "data.isolate_documents is false: a token attends to all earlier tokens of its pack."
        yield "With true, a token would attend only to its own document, and positions would restart in each."
    if data := explanation.data:
        sample = f" (in a sample of {data.sampled_packs:,} packs)" if data.sampled_packs < data.packs else ""
        yield (
            f"A pack has {data.documents_per_pack:.1f} documents on average{sample}. With false, "
            f"{data.tokens_after_first_document:.0%} of the tokens attend to another document, and full attention "
            f"needs {data.pairs_crossing / data.pairs_isolated:.2f} times the FLOPs. The packs, labels and steps are "
            "the same either way."
        )


def _split(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    split, dims = explanation.split, request.dims
    tokens = split.cu_seqlens[-1]
    yield (
        f"Rank 0's first micro-batch has {counted(tokens, 'token')} in "
        f"{counted(len(split.cu_seqlens) - 1, 'document')}." + " Other dp ranks have other packs." * (dims.dp > 1)
    )
    if len(split.ranks) != dims.sp:
        yield f"parallel.balance gives it an sp group of {counted(len(split.ranks), 'rank')}."
    if dims.pp > 1:
        yield "Every pipeline stage splits the micro-batch in the same way."
    columns = [["rank", *map(str, split.ranks)], ["holds tokens", *map(_spans, split.tokens)]]
    for attention in split.attention:
        columns.append([_column_title(attention), *(_tiles(own, tokens) for own in attention.tiles)])
    yield from _table(list(zip(*columns, strict=True)))
    if dims.tp > 1:
        yield f"Each rank in the table is the first of {dims.tp} tp ranks. The other tp ranks compute the other heads."
    if split.tp_tokens:
        yield "Outside attention and the MLP, the tp ranks also split the tokens:"
        yield from _table(
            [("rank", "holds tokens"), *zip(map(str, split.tp_ranks), map(_spans, split.tp_tokens), strict=True)]
        )


def _column_title(attention: AttentionSplit) -> str:
    window = f", sliding window of {attention.window:,}" if attention.window else ""
    return f"computes attention ({attention.name}{window})"


def _tiles(tiles: Sequence[Tile], tokens: int) -> str:
    """Describe a rank's tiles, with one item for all tiles that have the same heads."""
    queries: dict[tuple[range, range], list[range]] = {}
    for tile in tiles:
        queries.setdefault((tile.heads, tile.kv_heads), []).append(tile.queries)
    items = [
        f"heads {_spans([heads])} (KV heads {_spans([kv_heads])}) for "
        + ("all tokens" if ranges == [range(tokens)] else f"tokens {_spans(ranges)}")
        for (heads, kv_heads), ranges in queries.items()
    ]
    return abridged(items, _MAX_TILES, "; ") or "nothing"


def _spans(ranges: Iterable[range]) -> str:
    return ", ".join(f"{part[0]}-{part[-1]}" if len(part) > 1 else str(part[0]) for part in ranges if part) or "none"


def _compute(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    work = explanation.work
    yield (
        f"Per step, the busiest rank computes {_teraflops(work.matmul_flops)} of matmuls and "
        f"{_teraflops(work.attention_flops)} of attention. Its other kernels read and write "
        f"{size_text(work.other_bytes)}. It launches {counted(work.launches, 'kernel')}, and the host waits for the "
        f"device {counted(work.host_syncs, 'time')}."
    )


def _traffic(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    traffic, world = explanation.traffic, request.dims.world
    routing = ", if all experts get equally many tokens" * (request.dims.ep > 1)
    if traffic.exact:
        yield f"In step {traffic.step}, the ranks send exactly {traffic.total:,} bytes{routing}."
    else:
        yield (
            f"In step {traffic.step}, the ranks send about {size_text(traffic.total)}, extrapolated from a few ranks "
            "and micro-batches."
        )
    axes = {axis: size for axis, size in traffic.axes.items() if size}
    if rows := [(axis, size_text(size), size_text(size / world), _CONTENTS[axis]) for axis, size in axes.items()]:
        yield from _table([("axis", "total", "per rank", "contents"), *rows])


def _balance(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    chosen = explanation.balance[request.config.parallel.balance]
    yield f"A step takes an estimated {_seconds(chosen.estimated_seconds)}, with its traffic."
    if request.dims.dp * request.dims.pp > 1:
        yield (
            f"The imbalance is the modelled compute time of {counted(len(request.dealt_steps), 'step')} over that of a "
            f"perfectly even share. This job has parallel.balance={request.config.parallel.balance}."
        )
        rows = [
            (name, f"{own.imbalance:.2f}", _seconds(own.estimated_seconds), ", ".join(map(str, own.sp_degrees)))
            for name, own in explanation.balance.items()
        ]
        yield from _table([("balance", "imbalance", "step time", "sizes of sp groups"), *rows])


def _bubble(request: CheckRequest, explanation: Explanation) -> Iterator[str]:
    if request.dims.pp > 1:
        yield (
            f"With {report.micro_batches_text(request.micro_batches)}, each of the {request.dims.pp} pipeline stages "
            f"is idle for {explanation.bubble:.0%} of a step, if all take equally long and transfers are free."
        )
        model = request.model
        counts = [
            sum(block not in (model.embedding, model.head) for block in own) for own in model.chunks(request.dims)
        ]
        yield f"The {'virtual ' * (request.dims.pp_chunks > 1)}stages have these numbers of layers: {counts}."


def _section(title: str, lines: Iterable[str]) -> list[str]:
    """Indent `lines`, and put `title` in the margin of the first. A section without lines is left out."""
    wrapped = _wrapped(lines, _WIDTH - _INDENT)
    return [("" if number else title).ljust(_INDENT) + line for number, line in enumerate(wrapped)]


def _wrapped(lines: Iterable[str], width: int = _WIDTH) -> list[str]:
    """Wrap prose. Indented lines are tables or arguments to paste, and stay on one line."""
    return [
        part
        for line in lines
        for part in ([line] if line[0] == " " else textwrap.wrap(line, width, break_on_hyphens=False))
    ]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if len(rows) > _MAX_ROWS + 1:
        rows = [*rows[:5], ["..."] * len(rows[0]), *rows[-2:]]
    return aligned(rows)


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def _teraflops(flops: float) -> str:
    return f"{flops / 1e12:,.{0 if flops >= 1e14 else 3}f} TFLOP"
