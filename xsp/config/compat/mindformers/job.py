"""Translation of a MindFormers YAML file's training settings into xsp's config keys."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from xsp.config.compat.mindformers.model import REQUIRED_FOR_ANY_MODEL, model_config
from xsp.config.compat.mindformers.reader import SUFFIXES, MindFormersConfig, under
from xsp.config.compat.mindformers.rules import DATASET, IGNORED, LOADER, REQUIRED, TRANSLATED
from xsp.config.schema import DTYPE_NAMES
from xsp.config.settings import Setting

Values = Iterator[tuple[str, Any]]
"""Pairs of a MindFormers key and the value for the xsp key that it maps to. None leaves the xsp key unset."""

_SCHEDULES = {"ConstantWarmUpLR": "constant", "LinearWithWarmUpLR": "linear", "CosineWithWarmUpLR": "cosine"}
_METHODS = {"colossal": "ring", "ulysses": "ulysses", "hybrid": "auto"}
_MAX_PROFILED_STEPS = 10_000


def translate(yaml: MindFormersConfig, overrides: Mapping[str, Any]) -> tuple[list[Setting], list[str]]:
    """Return xsp's settings, and a note that lists the ignored keys.

    `overrides` are the `key=value` arguments that the caller will apply afterwards.
    """
    yaml.require(REQUIRED)
    yaml.ignore(IGNORED)
    yaml.reject_unknown(
        (key for key in yaml.settings if not key.startswith("model.")), [*TRANSLATED, *REQUIRED, *IGNORED]
    )
    values = {key: yaml.get(key, rule.default) for key, rule in TRANSLATED.items() if not rule.how}
    values["checkpoint.save_path"] = values["checkpoint.save_path"] or None
    values.update(_schedule(yaml, overrides))
    for read in (_parallelism, _layers, _data, _numerics, _checkpoints, _profile):
        values.update(read(yaml))
    if "model.path" in overrides:  # The file's random initialization must not apply to another model.
        yaml.require(REQUIRED_FOR_ANY_MODEL)
        yaml.ignore(
            key
            for key in yaml.settings
            if key.startswith("model.") and key not in {*TRANSLATED, *REQUIRED_FOR_ANY_MODEL}
        )
        yaml.ignore(["checkpoint.load_path"])
    else:
        model_config(yaml)
        if not yaml.path.lower().endswith(SUFFIXES):
            yaml.problems.append(f"{yaml.path} is a MindFormers config, so its name must end in .yaml or .yml.")
        values.update(_initial_weights(yaml))
    settings = [
        Setting(TRANSLATED[key].key, value, f"{yaml.place(key)}{key}: ")
        for key, value in values.items()
        if value is not None
    ]
    return [Setting("model.path", yaml.path), Setting("data.packing", "stream"), *settings], _notes(yaml, overrides)


def _initial_weights(yaml: MindFormersConfig) -> Values:
    loads = bool(yaml.get("checkpoint.load_path"))
    if loads and not yaml.flag("checkpoint.no_load_optim"):
        yaml.reject("checkpoint.no_load_optim", "xsp cannot load MindFormers' optimizer state. It must be true")
    yield "checkpoint.load_path", "pretrained" if loads else "random"


def _schedule(yaml: MindFormersConfig, overrides: Mapping[str, Any]) -> Values:
    schedule = yaml.choice("lr_scheduler.type", _SCHEDULES)
    yield "lr_scheduler.type", schedule
    if schedule == "cosine":
        yield "lr_scheduler.lr_end", yaml.get("lr_scheduler.lr_end")
    else:
        yaml.ignore(["lr_scheduler.lr_end"])
    ratio, steps = yaml.get("lr_scheduler.warmup_ratio"), overrides.get("train.steps", yaml.get("training.steps", 1000))
    if ratio is None:
        yield "lr_scheduler.warmup_steps", yaml.count("lr_scheduler.warmup_steps", 0, minimum=0)
    elif type(ratio) not in (int, float) or not 0 <= ratio <= 1:
        yaml.reject("lr_scheduler.warmup_ratio", "it must be a number from 0 to 1")
    else:
        yaml.ignore(["lr_scheduler.warmup_steps"])
        # MindFormers rounds the warmup down and xsp rounds a fraction up, so pass a step count if it is known.
        yield "lr_scheduler.warmup_ratio", int(steps * ratio) if type(steps) is int and steps > 0 else ratio


def _parallelism(yaml: MindFormersConfig) -> Values:
    context, shard = yaml.get("parallelism.context_parallel", 1), "parallelism.data_parallel_shard"
    context = context if type(context) is int and context > 0 else 1  # The schema rejects other values.
    yaml.choice(f"{shard}_strategy", {"optim_grads_params": ""}, "optim_grads_params")
    yield f"{shard}_strategy", 3
    if yaml.get(shard, -1) != -1:
        yield shard, yaml.count(shard, 1) * context
    method, degree = "parallelism.context_parallel_method", "parallelism.ulysses_degree_in_cp"
    if context == 1:
        yaml.ignore([method, degree])
        return
    attention = yaml.choice(method, _METHODS, "colossal")
    yield method, attention
    if attention != "auto":
        yaml.ignore([degree])
    elif yaml.get(degree) is None or context % (ulysses := yaml.count(degree, 1)):
        yaml.reject(
            degree, f"the hybrid method needs a Ulysses degree that divides context_parallel, which is {context}"
        )
    else:
        yield degree, context // ulysses


def _layers(yaml: MindFormersConfig) -> Values:
    layers, key = yaml.get("model.num_hidden_layers"), "parallelism.pipeline_parallel_layers_per_stage"
    chunks = yaml.get("parallelism.pipeline_parallel_interleave_num", 1)
    if (stages := yaml.get(key, "auto")) != "auto":
        parts = [_layer_numbers(stage) for stage in stages] if isinstance(stages, list) else []
        named, degree = sorted(n for part in parts for n in part), yaml.get("parallelism.pipeline_parallel", 1)
        if not parts or not all(parts) or named != list(range(len(named))):
            yaml.reject(key, "it must be auto, or a list such as [0-9, 10-19] that lists each layer once")
        elif list(chain(*(virtual := _virtual_stages(stages, chunks) or parts))) != named:
            yaml.ignore([key])  # No pipeline runs the layers in this order.
        else:
            counts = list(map(len, virtual))
            # `even` stays valid if pp or the number of layers is overridden.
            yield (
                key,
                "even" if len(parts) == degree and {count * len(counts) for count in counts} == {layers} else counts,
            )
    mode = yaml.choice("recompute.mode", {"None": "none", "full": "full", "select": "full"}, "None")
    yield "recompute.mode", mode
    if mode != "full" or len(_layer_numbers(yaml.get("recompute.full_recompute_layer"))) != layers:
        yaml.ignore(["recompute.full_recompute_layer"])


def _virtual_stages(stages: list[Any], chunks: object) -> list[list[int]] | None:
    """Return the layers of each virtual stage, if each stage lists one range of layers for each of its chunks."""
    spans = [(",".join(map(str, stage)) if isinstance(stage, list) else str(stage)).split(",") for stage in stages]
    if any(len(own) != chunks for own in spans):
        return None
    return [_layer_numbers(span) for concurrent in zip(*spans, strict=True) for span in concurrent]


def _layer_numbers(layers: Any) -> list[int]:
    """Parse layer numbers such as 3, `0-9`, `0-1, 4-5` or a list of these. Return an empty list if they are invalid."""
    text = ",".join(map(str, layers if isinstance(layers, list) else [layers]))
    spans = [re.fullmatch(r" *(\d{1,4})(?: *- *(\d{1,4}))? *", part) for part in text.split(",")]
    if not all(spans):
        return []
    return list({n: None for span in spans if span for n in range(int(span[1]), int(span[2] or span[1]) + 1)})


def _data(yaml: MindFormersConfig) -> Values:
    paths = yaml.get(f"{DATASET}.data_path")
    yield f"{DATASET}.data_path", paths[0] if isinstance(paths, list) and len(paths) == 1 else paths
    length = f"{DATASET}.seq_length" if yaml.get(f"{DATASET}.seq_length") is not None else "model.seq_length"
    yield length, yaml.get(length)
    if yaml.get("model.seq_length") != yaml.get(length):
        yaml.ignore(["model.seq_length"])
    fractions = [float(fraction) for fraction in re.findall(r"\d*\.?\d+", str(yaml.get(f"{DATASET}.split", 1)))]
    if not fractions or not fractions[0] or any(fractions[1:]):
        yaml.reject(
            f"{DATASET}.split",
            "xsp holds out validation data by a hash of each document, with data.eval_fraction. It must be 1, 0, 0",
        )
    masks = under(DATASET, "create_compressed_eod_mask create_attention_mask reset_attention_mask reset_position_ids")
    compressed, created, reset, positions = map(yaml.flag, masks)
    isolated = compressed or (created and reset)
    # Isolation without reset positions is fine: within a document, RoPE depends only on relative positions.
    if positions and not isolated:
        yaml.reject(
            f"{DATASET}.reset_position_ids", "xsp resets the position ids only if the attention mask is reset too"
        )
    yield f"{DATASET}.reset_attention_mask", isolated
    yield f"{DATASET}.eod_mask_loss", not yaml.flag(f"{DATASET}.eod_mask_loss")


def _numerics(yaml: MindFormersConfig) -> Values:
    yield "model.compute_dtype", yaml.choice("model.compute_dtype", DTYPE_NAMES, "bfloat16")
    kind, rate = "model.moe_router_load_balancing_type", "model.moe_router_bias_update_rate"
    if not yaml.get("model.moe_aux_loss_coeff"):
        yaml.ignore([kind])
    elif yaml.get(kind) != "seq_aux_loss":
        yaml.reject(kind, "xsp implements only the sequence-wise auxiliary loss. It must be seq_aux_loss")
    if yaml.flag("model.moe_router_enable_expert_bias", yaml.get("model.model_type") == "deepseek_v3"):
        yield rate, yaml.get(rate, 0.001)
    else:
        yaml.ignore([rate])


def _checkpoints(yaml: MindFormersConfig) -> Values:
    keys = ["checkpoint.save_interleaved_steps", "checkpoint.save_max"]
    if yaml.flag("checkpoint.enable_save", True):
        yield from ((key, yaml.get(key)) for key in keys)
    else:
        yaml.ignore(keys)
        yield "checkpoint.enable_save", 0


def _profile(yaml: MindFormersConfig) -> Values:
    if not yaml.flag("profiler.enable_profiling"):
        yaml.ignore(["profiler.start_step", "profiler.end_step", "profiler.profiler_rank"])
        return
    steps = range(yaml.count("profiler.start_step", 1), yaml.count("profiler.end_step", 1) + 1)
    if not 0 < len(steps) <= _MAX_PROFILED_STEPS:
        yaml.reject("profiler.end_step", f"it must be from {steps.start} to {steps.start + _MAX_PROFILED_STEPS - 1}")
        return
    yield "profiler.start_step", list(steps)
    yield "profiler.profiler_rank", yaml.get("profiler.profiler_rank")


def _notes(yaml: MindFormersConfig, overrides: Mapping[str, Any]) -> list[str]:
    sections: dict[str, list[str]] = {}
    for key in filter(yaml.ignored.__contains__, yaml.settings):
        sections.setdefault(key.partition(".")[0], []).append(key.rpartition(".")[2])
    listed = "; ".join(name if names == [name] else f"{name} ({', '.join(names)})" for name, names in sections.items())
    sentences = [f"These keys of {yaml.path} have no effect: {listed}."] if listed else []
    if not yaml.get(f"{LOADER}.shuffle") and "data.shuffle" not in overrides:
        sentences.append(
            "MindFormers shuffles Megatron data even with shuffle set to false. xsp needs data.shuffle=true."
        )
    return [" ".join(sentences)] if sentences else []
