import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.data.indexed import write_indexed
from xsp.commands.train import train
from xsp.config.compat.mindformers.rules import DATASET, LOADER
from xsp.config.load import load, load_with_notes
from xsp.errors import InputError
from xsp.families import build_model
from xsp.hub.source import locate
from xsp.run.job import dims_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "deepseek-v3-mindformers.yaml"
STAGES = "parallelism.pipeline_parallel_layers_per_stage"
INTERLEAVE = "parallelism.pipeline_parallel_interleave_num"
ABSENT = object()


@pytest.fixture
def edited(tmp_path):
    """The example with other values for some dotted keys."""

    def save(changes):
        tree = yaml.safe_load(EXAMPLE.read_text())
        for key, value in changes.items():
            *parents, name = key.split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = value
            if value is ABSENT:
                del branch[name]
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
        return str(tmp_path / "job.yaml")

    return save


def test_the_example_is_this_job():
    own = [
        f"model={{path: '{EXAMPLE}', init: random}}",
        "data={path: data/wiki_text_document, seq_len: 4096, packing: stream, isolate_documents: false}",
        "data.predict_next_document=true",
        "parallel={world: 2048, tp: 4, pp: 4, zero: 3, zero_group: 16, tp_sequence_parallel: false}",
        "parallel.pp_layers=even",
        "train={steps: 1000, global_batch: 512, micro_batch: 2, recompute: full, dtype: bfloat16}",
        "train={seed: 42, deterministic: true}",
        "optim={lr: 1e-5, schedule: constant, warmup: 0, weight_decay: 0.01}",
        "moe={balance_loss: 0.0006, bias_rate: 0.001}",
        "output.dir=runs/deepseek-v3-mindformers",
    ]
    assert load([str(EXAMPLE)]) == load(own)


@pytest.mark.parametrize(
    ("typed", "world", "dp"),
    [([], None, 128), ([], 1024, 64), (["parallel.dp=16"], None, 16), (["parallel.pp=8"], None, 64)],
)
def test_rank_size_determines_dp_unless_something_else_does(typed, world, dp):
    parallel = load([str(EXAMPLE), *typed]).parallel
    assert dims_of(parallel, parallel.ranks(world)).dp == dp


def test_a_clusters_ranks_are_not_started_on_one_machine(monkeypatch):
    monkeypatch.setattr("xsp.commands.train.run_ranks", lambda *_: pytest.fail("The job was started."))
    with pytest.raises(InputError, match="for 2,048 ranks"):
        train([str(EXAMPLE)])


HYBRID = {"parallelism.context_parallel_method": "hybrid", "parallelism.ulysses_degree_in_cp": 4}
PROFILED = {"enable_profiling": True, "start_step": 6, "end_step": 7, "profiler_rank": [0, 9]}


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({STAGES: ["0-8", "9-19", "20-30", list(range(31, 40))]}, "parallel.pp_layers=[9, 11, 11, 9]"),
        ({STAGES: ["0-19", "20-39"]}, "parallel.pp_layers=[20, 20]"),
        ({STAGES: [f"{n}-{n + 4}, {n + 20}-{n + 24}" for n in (0, 5, 10, 15)]}, "parallel.pp_layers=auto"),
        ({INTERLEAVE: 2, STAGES: [f"{n}-{n + 4}, {n + 20}-{n + 24}" for n in (0, 5, 10, 15)]}, "parallel.pp_chunks=2"),
        ({INTERLEAVE: 2}, "parallel.pp_chunks=2"),
        (
            {INTERLEAVE: 2, STAGES: ["0-3, 20-24", "4-9, 25-30", "10-14, 31-36", "15-19, 37-39"]},
            "parallel={pp_chunks: 2, pp_layers: [4, 6, 5, 5, 5, 6, 6, 3]}",
        ),
        ({"checkpoint.async_save": True}, "output.async_save=true"),
        ({"optimizer.enable_cpu_offload": True}, "optim.offload=true"),
        ({"parallelism.data_parallel_shard": -1}, "parallel.zero_group=auto"),
        ({"parallelism.context_parallel": 2}, "parallel={sp: 2, attention: ring, zero_group: 32}"),
        ({"parallelism.context_parallel": 8, **HYBRID}, "parallel={sp: 8, ring: 2, zero_group: 128}"),
        ({"recompute": None}, "train.recompute=none"),
        ({"recompute.mode": "None"}, "train.recompute=none"),
        ({"lr_scheduler.warmup_ratio": 0.0129}, "optim.warmup=12"),
        (
            {"lr_scheduler": {"type": "CosineWithWarmUpLR", "lr_end": 1e-6, "warmup_steps": 7}},
            "optim={schedule: cosine, min_lr: 1e-6, warmup: 7}",
        ),
        ({f"{DATASET}.data_path": ["0.3", "a", "0.7", "b"]}, "data={path: [0.3, a, 0.7, b]}"),
        ({f"{DATASET}.create_compressed_eod_mask": True}, "data.isolate_documents=true"),
        ({f"{DATASET}.eod_mask_loss": True}, "data.predict_next_document=false"),
        ({f"{DATASET}.reset_attention_mask": True}, "data.isolate_documents=false"),
        ({"model.moe_router_enable_expert_bias": False}, "moe.bias_rate=0"),
        ({"profiler": PROFILED}, "profile={steps: [6, 7], ranks: [0, 9]}"),
        ({"checkpoint.load_path": "weights", "checkpoint.no_load_optim": True}, "model.init=pretrained"),
    ],
)
def test_a_key_means_what_it_does_in_mindformers(edited, changes, same):
    expected = load([edited({}), same])
    assert load([edited(changes)]) == expected


def test_overrides_rescale_the_warmup_and_turn_off_random_initialization(edited):
    config = load([edited({"lr_scheduler.warmup_ratio": 0.1}), "train.steps=50", "model.path=trained"])
    assert (config.optim.warmup, config.model.init) == (5, "pretrained")


@pytest.mark.parametrize(
    ("key", "value", "why"),
    [
        ("optimizer.type", "Muon", "It must be AdamW"),
        ("optimizer.momentum", 0.9, "does not know this key"),
        ("lr_scheduler.type", "PolynomialWithWarmUpLR", "xsp supports only ConstantWarmUpLR or"),
        ("lr_scheduler.warmup_ratio", 2, "from 0 to 1"),
        ("training.local_batch_size", 0, "train.micro_batch is 0, but must be a positive integer"),
        ("training.rampup_batch_size", [8, 8, 100], "constant"),
        ("parallelism.tensor_paralel", 2, "nearest known key is 'parallelism.tensor_parallel'"),
        ("parallelism.context_parallel_size", 2, "xsp's key is parallel.sp"),
        ("parallelism.data_parallel_shard", "all", "an integer"),
        (STAGES, ["0-9", "9-19", "20-29", "30-39"], "lists each layer once"),
        (f"{LOADER}.type", "MindDataset", "only the Megatron datasets"),
        (f"{DATASET}.split", "98, 2, 0", "with data.eval_fraction"),
        (f"{DATASET}.pad", 0, "It must be -1"),
        (f"{DATASET}.reset_position_ids", True, "only if the attention mask is reset"),
        ("model.model_type", "glm4", "xsp supports only deepseek_v3 or"),
        ("model.num_nextn_predict_layers", 1, "multi-token prediction"),
        ("model.hidden_dropout", 0.1, "no dropout"),
        ("model.normalization", "LayerNorm", "this model family uses RMSNorm. It must be RMSNorm"),
        ("model.compute_dtype", "float16", "xsp supports only bfloat16"),
        ("model.moe_router_load_balancing_type", "aux_loss", "must be seq_aux_loss"),
        ("model.moe_shared_expert_intermediate_size", 1024, "which is 2048"),
        ("model.mscale_all_dim", 0, "must equal mscale"),
        ("model.position_embedding_type", "rope", "still scales scores"),
        ("model.enable_hyper_connections", True, "does not know this key"),
    ],
)
def test_what_would_change_the_maths_is_rejected_with_its_line(edited, key, value, why):
    path = edited({key: value})
    with pytest.raises(InputError) as caught:
        load([path])
    (problem,) = caught.value.problems
    line = int(problem.removeprefix(f"{path}, line ").partition(":")[0])
    assert Path(path).read_text().splitlines()[line - 1].strip().startswith(f"{key.rpartition('.')[2]}:")
    assert key in problem
    assert why in problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.num_nextn_predict_layers": ABSENT}, "is not set, but MindFormers defaults to 1"),
        ({"checkpoint.load_path": "weights"}, "cannot load MindFormers' optimizer state"),
        ({"runner_config.epochs": 2}, "graph mode"),
    ],
)
def test_a_default_or_a_format_that_would_change_the_maths_is_rejected(edited, changes, message):
    with pytest.raises(InputError, match=message):
        load([edited(changes)])


def test_keys_without_effect_make_one_note(edited):
    path = edited({"swap.enable": True, "recompute.full_recompute_layer": [0], "callbacks": [{"type": "Loss"}]})
    ignored = "recompute (full_recompute_layer); train_dataset (sizes, eod); swap (enable); callbacks"
    (note,) = load_with_notes([path])[1]
    assert note.startswith(f"These keys of {path} have no effect: {ignored}.")


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_note_says_that_mindformers_would_shuffle_data_that_xsp_does_not(edited, shuffle):
    (note,) = load_with_notes([edited({f"{LOADER}.shuffle": shuffle})])[1]
    assert (" shuffle " in note) != shuffle


def test_the_inline_models_yarn_starts_from_its_one_length():
    config = locate(str(EXAMPLE)).config
    yarn = {"factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    assert config["rope_scaling"] == {"type": "yarn", "original_max_position_embeddings": 163840, **yarn}


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ({"model_type": "qwen3", "intermediate_size": 12288, "num_key_value_heads": 8}, 8_190_735_360),
        ({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}, 30_532_122_624),
    ],
)
def test_inline_qwen3_models_have_their_published_sizes(edited, model, parameters):
    path = edited({"model": {"num_hidden_layers": 36, "hidden_act": "fusedswiglu"} | model})
    assert build_model(locate(path).settings()).parameter_count == parameters


def test_mindformers_own_checkpoint_is_rejected(edited, tmp_path):
    (tmp_path / "common.json").touch()
    with pytest.raises(InputError, match="MindFormers' own format"):
        locate(edited({"checkpoint.load_path": str(tmp_path)}))


@pytest.mark.slow
def test_a_debug_model_trains_from_transformers_loss_and_exports_to_it(edited, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8, "initializer_range": 0.3}
    sizes |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 1}
    sizes |= {"moe_intermediate_size": 16, "n_routed_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"n_group": 2, "topk_group": 1, "compute_dtype": "float32"}
    run, tokens = tmp_path / "run", np.random.default_rng(0).integers(50, size=8 * 16)
    write_indexed(tmp_path / "text", np.split(tokens, [5, 40, 99]))
    path = edited(
        {f"model.{name}": value for name, value in sizes.items()}
        | {"rank_size": 2, "parallelism": {"data_parallel_shard": 2}}
        | {"training.steps": 3, "training.global_batch_size": 8, "lr_scheduler.learning_rate": 0.01}
        | {f"{DATASET}.data_path": ["1", str(tmp_path / "text")], f"{DATASET}.seq_length": 16}
        | {"checkpoint": {"save_path": str(run), "load_path": str(tmp_path / "start"), "no_load_optim": True}}
        | {f"{LOADER}.shuffle": False}
    )
    inputs, targets = torch.tensor(tokens).reshape(8, 16), torch.tensor(np.roll(tokens, -1))
    targets[-1] = -100  # Attention and targets both cross a document's end.

    def loss_of(model):
        return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets).item()

    torch.manual_seed(0)
    start = AutoModelForCausalLM.from_config(AutoConfig.for_model(**locate(path).config))
    start.save_pretrained(tmp_path / "start")
    command, environment = [sys.executable, "-m", "xsp", "train", path], os.environ | {"XSP_BACKEND": "torch-cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("have no effect") == 1
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert math.isclose(losses[0], loss_of(start), rel_tol=1e-5)
    assert loss_of(AutoModelForCausalLM.from_pretrained(run / "final")) < losses[2] < losses[0]
    assert load([str(run / "resolved.yaml")]).model.path == path
