"""The MindFormers PyNative keys that xsp translates, ignores or restricts, apart from the model's sizes.

The tables in docs/other-trainers.md are generated from these rules.
"""

from typing import Any, NamedTuple

from xsp.config.compat.mindformers.reader import Required, under

LOADER = "train_dataset.dataloader"
DATASET = f"{LOADER}.config"


class Translated(NamedTuple):
    """The xsp key that a MindFormers key maps to."""

    key: str
    how: str = ""
    """How the value is converted, for the manual. Empty if the value is passed on unchanged."""
    default: Any = None
    """MindFormers' default, for a value that is passed on unchanged."""


_ISOLATING = Translated("data.isolate_documents", "True if the mask is compressed, or is both created and reset.")
_PROFILED = Translated("profile.steps", "From `start_step` to `end_step`, if profiling is enabled.")
_BIAS = Translated("moe.bias_rate", "The update rate, if the expert bias is enabled. The default is 0.001.")

TRANSLATED = {
    "rank_size": Translated("parallel.world"),
    "checkpoint.save_path": Translated("output.dir"),
    "checkpoint.enable_save": Translated("output.save_every", "False becomes 0."),
    "checkpoint.save_interleaved_steps": Translated("output.save_every", "Ignored if `enable_save` is false."),
    "checkpoint.save_max": Translated("output.keep", "Ignored if `enable_save` is false."),
    "checkpoint.async_save": Translated("output.async_save", default=False),
    "checkpoint.load_path": Translated(
        "model.init", "A Hugging Face folder becomes `pretrained`. An empty path becomes `random`."
    ),
    "checkpoint.no_load_optim": Translated("model.init", "Must be true if there is a `load_path`."),
    "training.steps": Translated("train.steps", default=1000),
    "training.local_batch_size": Translated("train.micro_batch", default=1),
    "training.global_batch_size": Translated("train.global_batch", default=1),
    "training.max_norm": Translated("optim.clip", default=1.0),
    "training.seed": Translated("train.seed", default=42),
    "training.deterministic": Translated("train.deterministic", default=False),
    "optimizer.betas": Translated("optim.betas", default=[0.9, 0.95]),
    "optimizer.eps": Translated("optim.eps", default=1e-8),
    "optimizer.weight_decay": Translated("optim.weight_decay", default=0.01),
    "optimizer.enable_cpu_offload": Translated("optim.offload", default=False),
    "lr_scheduler.type": Translated(
        "optim.schedule", "Must be `ConstantWarmUpLR`, `LinearWithWarmUpLR` or `CosineWithWarmUpLR`."
    ),
    "lr_scheduler.learning_rate": Translated("optim.lr", default=1e-5),
    "lr_scheduler.lr_end": Translated("optim.min_lr", "Used only by the cosine schedule."),
    "lr_scheduler.warmup_ratio": Translated("optim.warmup", "That fraction of all steps, rounded down."),
    "lr_scheduler.warmup_steps": Translated("optim.warmup", "Ignored if `warmup_ratio` is set."),
    "parallelism.tensor_parallel": Translated("parallel.tp", default=1),
    "parallelism.sequence_parallel": Translated("parallel.tp_sequence_parallel", default=False),
    "parallelism.context_parallel": Translated("parallel.sp", default=1),
    "parallelism.context_parallel_method": Translated(
        "parallel.attention", "`colossal` becomes `ring`, `ulysses` is unchanged, and `hybrid` sets `parallel.ring`."
    ),
    "parallelism.ulysses_degree_in_cp": Translated(
        "parallel.ring", "With `hybrid`, `context_parallel` divided by this value."
    ),
    "parallelism.expert_parallel": Translated("parallel.ep", default=1),
    "parallelism.pipeline_parallel": Translated("parallel.pp", default=1),
    "parallelism.pipeline_parallel_layers_per_stage": Translated(
        "parallel.pp_layers",
        "The number of layers per stage, or per virtual stage with interleaving. Ignored if out of order.",
    ),
    "parallelism.pipeline_parallel_interleave_num": Translated("parallel.pp_chunks", default=1),
    "parallelism.data_parallel_shard": Translated(
        "parallel.zero_group", "Multiplied by `context_parallel`. -1 becomes `auto`."
    ),
    "parallelism.data_parallel_shard_strategy": Translated(
        "parallel.zero", "`optim_grads_params`, the default, becomes ZeRO-3."
    ),
    "recompute.mode": Translated("train.recompute", "`full` and `select` both recompute every layer."),
    "recompute.full_recompute_layer": Translated("train.recompute", "Ignored unless it lists every layer."),
    f"{LOADER}.shuffle": Translated("data.shuffle", default=False),
    f"{DATASET}.data_path": Translated(
        "data.path", "A prefix, or a blend of weights and prefixes. It also sets `data.packing=stream`."
    ),
    f"{DATASET}.split": Translated("data.path", "Must assign all data to training, such as `1, 0, 0`."),
    f"{DATASET}.seq_length": Translated("data.seq_len", "The length of each sample."),
    f"{DATASET}.create_compressed_eod_mask": _ISOLATING,
    f"{DATASET}.create_attention_mask": _ISOLATING,
    f"{DATASET}.reset_attention_mask": _ISOLATING,
    f"{DATASET}.reset_position_ids": Translated(
        "data.isolate_documents", "May be true only if documents are isolated."
    ),
    f"{DATASET}.eod_mask_loss": Translated("data.predict_next_document", "The negated value."),
    "model.seq_length": Translated("data.seq_len", "Used if the dataset sets no length."),
    "model.compute_dtype": Translated("train.dtype", "`bfloat16`, the default, or `float32`."),
    "model.moe_aux_loss_coeff": Translated("moe.balance_loss", default=0.0),
    "model.moe_router_load_balancing_type": Translated(
        "moe.balance_loss", "Must be `seq_aux_loss`, unless the coefficient is 0."
    ),
    "model.moe_router_enable_expert_bias": _BIAS,
    "model.moe_router_bias_update_rate": _BIAS,
    "profiler.enable_profiling": _PROFILED,
    "profiler.start_step": _PROFILED,
    "profiler.end_step": _PROFILED,
    "profiler.profiler_rank": Translated("profile.ranks", "By default, only rank 0."),
}

_DECAY = Required(([],), "xsp applies weight decay to all weights except norms and biases")
_WHOLE_RUN = Required((), "xsp's learning rate decays over the whole run")
_MEGATRON = "xsp reads only the Megatron datasets of MindFormers"

REQUIRED = {
    "training.rampup_batch_size": Required((), "xsp's batch size is constant"),
    "optimizer.type": Required(("AdamW",), "xsp supports only AdamW"),
    "optimizer.weight_decay_include": _DECAY,
    "optimizer.weight_decay_exclude": _DECAY,
    "lr_scheduler.warmup_lr_init": Required((0,), "xsp's warmup starts from 0"),
    "lr_scheduler.num_cycles": Required((0.5,), "xsp's cosine schedule has no restarts"),
    "lr_scheduler.decay_steps": _WHOLE_RUN,
    "lr_scheduler.decay_ratio": _WHOLE_RUN,
    "parallelism.context_parallel_mask_type": Required(("causal",), "xsp's attention is causal"),
    "parallelism.disable_gradient_division": Required((True,), "xsp sums gradients over the ranks"),
    f"{LOADER}.type": Required(("BlendedMegatronDatasetDataLoader",), _MEGATRON),
    f"{LOADER}.datasets_type": Required(("GPTDataset",), _MEGATRON),
    f"{DATASET}.pad": Required((-1,), "xsp does not mask a padding token in Megatron data"),
    f"{DATASET}.add_extra_token_to_sequence": Required((True,), "the last token of a sample has a label in xsp"),
    **dict.fromkeys(
        under("lora_config", "target_modules exclude_layers lora_rank lora_alpha lora_dropout lora_a_std lora_b_std"),
        Required((), "xsp uses other module names, so LoRA needs lora.rank, lora.alpha and lora.targets"),
    ),
}

IGNORED = (
    *under(
        "checkpoint",
        "no_save_optim prefix remove_redundancy load_balanced "
        "load_worker_number save_global_layout_cache reshard_worker_num",
    ),
    *under("optimizer", "use_fused enable_fused_opt"),
    "lr_scheduler.total_steps",  # MindFormers overwrites it with training.steps.
    *under(
        "parallelism",
        "reshard_after_forward_policy cpu_offload dense_fsdp_shard_size context_parallel_async "
        "pipeline_parallel_schedule pipeline_parallel_microbatch_size "
        "pipeline_parallel_overlap_p2p pipeline_parallel_overlap_b_f pipeline_parallel_enable_dxdw_split "
        "pipeline_parallel_p2p_transport enable_mc2 enable_loss_parallel npu_nums_per_device "
        "moe_token_dispatcher_type expert_parallel_async_d2h expert_parallel_use_safe_tokens",
    ),
    *under("recompute", "select_module exclude_op"),
    *under("train_dataset", "drop_remainder num_parallel_workers prefetch_size numa_enable use_distribute_dataset"),
    *under(LOADER, "sizes column_names python_multiprocessing dataset_dir"),
    *under(
        DATASET,
        "seed eod eod_pad_length compressed_eod_mask_length mmap_bin_files path_to_cache num_dataset_builder_threads "
        "drop_last_partial_validation_sequence",
    ),
    *under("profiler", "output_path profiler_level mstx profile_memory profile_cpu with_stack"),
    "recompute_comm",
    "swap",
    "monitor",
    "callbacks",
    "context",
)
