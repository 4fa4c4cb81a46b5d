import json
import shutil

import pytest

from tests.conftest import BACKENDS
from tests.support import jobs, reference
from tests.support.equal import assert_equal, assert_errs_at_most_twice
from xsp.errors import InputError
from xsp.families import build_model
from xsp.hub.config.hf_config import HFConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 100.0,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama, tied, with a padding token": ("llama", {"tie_word_embeddings": True, "pad_token_id": 3}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rotary": ("llama", {"rope_parameters": LLAMA3}),
    "linear rotary": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
    "yarn rotary": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 with a window on one layer": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 with biases and a window": ("qwen3", {"attention_bias": True, **WINDOWED}),
}
STEP = [[[*jobs.documents(23, 1, 9), {"input_ids": [3, 5, 3, 3, 7]}]]]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_equals_transformers(ranks, variant):
    family, config = VARIANTS[variant]
    folder = reference.checkpoint(family, 6, 2, hidden_size=48, **config)
    assert_equal(ranks(jobs.gradients, folder, STEP, sp=2)[0], reference.gradients(folder, STEP))


@pytest.mark.sampled
@pytest.mark.parametrize("sp", [1, 2, 3, *(pytest.param(sp, marks=pytest.mark.slow) for sp in (4, 8))])
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 2), (9, 3), (14, 2), (28, 4), (40, 10), (2, 1)])
def test_any_heads_on_any_number_of_ranks_equal_transformers(ranks, heads, kv_heads, sp):
    folder = reference.checkpoint("qwen2", heads, kv_heads, **WINDOWED)
    expected = reference.gradients(folder, STEP)
    for found in ranks(jobs.gradients, folder, STEP, sp=sp):
        assert_equal(found, expected)


def test_the_old_rope_config_gives_the_same_model(mesh, tmp_path):
    new = reference.checkpoint("qwen2", rope_parameters=YARN, max_position_embeddings=64, **WINDOWED)
    config = json.loads((new / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {
        "rope_theta": 100.0,
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16},
    }
    old = shutil.copytree(new, tmp_path / "old")
    (old / "config.json").write_text(json.dumps(config))
    assert_equal(jobs.gradients(mesh, old, STEP), reference.gradients(new, STEP))


@pytest.mark.parametrize("sp", [1, 3])
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "mindspore-cpu"])
def test_bfloat16_error_is_at_most_twice_that_of_transformers(ranks, sp):
    folder, step = reference.checkpoint("qwen3", 9, 3), [[jobs.documents(150, 41)]]
    exact, theirs = reference.gradients(folder, step), reference.gradients(folder, step, "bfloat16")
    ours = ranks(jobs.gradients, folder, step, ["train.dtype=bfloat16"], sp=sp)[0]
    assert_errs_at_most_twice(ours.grads, theirs.grads, exact.grads)
    assert ours.loss == pytest.approx(exact.loss, rel=2**-9)


@pytest.mark.parametrize("backend", ["mindspore-cpu"])
def test_a_backend_without_bfloat16_rejects_it(mesh):
    with pytest.raises(InputError, match=r"^train\.dtype is bfloat16, but mindspore-cpu trains in float32\.$"):
        mesh.backend.choose_dtype("bfloat16")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"pad_token_id": 96}, "pad_token_id"),
        ({"rms_norm_eps": 0}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "proportional", "factor": 2}}, "proportional"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types .* num_hidden_layers is 2"),
    ],
)
def test_a_setting_that_is_unsupported_is_rejected_by_name(change, named):
    config = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, **reference.SMALL, **change}
    with pytest.raises(InputError, match=named):
        build_model(HFConfig(config, "config.json"))


def test_a_tied_head_that_the_checkpoint_stores_with_other_values_is_rejected(mesh):
    with pytest.raises(InputError, match=r"ties lm_head\.weight"):
        jobs.trainer_of(mesh, reference.checkpoint(), ["model.overrides.tie_word_embeddings=true"])
