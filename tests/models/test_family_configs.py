"""The full-size config of each family, and the settings that a family rejects."""

import json
import re

import pytest
import torch
import transformers

from tests.commands.jobs import XSP, succeed
from tests.support import layouts, reference
from tests.support.published import FULL_SIZE
from xsp.errors import InputError
from xsp.families import build_model, debug_hf_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.freeze import freeze


def transformers_count(config):
    """The parameters of the text model."""
    options = {key: value for key, value in config.items() if key not in ("model_type", "quantization_config")}
    kind = config["model_type"].replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = reference.auto_class(config).from_config(transformers.AutoConfig.for_model(kind, **options))
    return sum(x.numel() for name, x in model.named_parameters() if not re.search("visual|vision|multi_modal", name))


@pytest.mark.parametrize("family", FULL_SIZE)
def test_a_full_size_config_has_transformers_parameter_count(family):
    config = {"model_type": family} | FULL_SIZE[family]
    assert build_model(HFConfig(config, "config.json")).parameter_count == transformers_count(config)


@pytest.mark.long
@pytest.mark.parametrize("target", ["a100", "910b"])
@pytest.mark.parametrize("family", FULL_SIZE if layouts.EXHAUSTIVE else ["gpt_oss", "qwen3_5_moe", "gemma3"])
def test_a_full_size_config_passes_xsp_check(tmp_path, family, target):
    (tmp_path / "config.json").write_text(json.dumps(config := {"model_type": family} | FULL_SIZE[family]))
    count = transformers_count(config)
    world, ep = (1024, 64) if count > 1e11 else (64, 4 if "experts" in str(config) else 1)
    job = [
        f"model.path={tmp_path}",
        "data.path=absent",
        f"parallel={{sp: 2, ep: {ep}, zero: 3}}",
        "train.recompute=full",
    ]
    result = json.loads(succeed([*XSP, "check", *job, "--world", str(world), "--target", target, "--json"]).stdout)
    assert (result["ok"], result["parameters"]) == (True, count)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "mlp_bias", True),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("glm4_moe", "hidden_act", "gelu"),
        ("glm4_moe", "num_local_experts", 2),
        ("glm4_moe_lite", "first_k_dense_replace", 2),
        ("gpt_oss", "quantization_config", {"quant_method": "awq"}),
        ("gpt_oss", "swiglu_limit", 0),
        ("minimax_m2", "attn_type_list", [0, 1]),
        ("minimax_m2", "shared_intermediate_size", 64),
        ("minimax_m2", "sliding_window", 8),
        ("mixtral", "router_jitter_noise", 0.01),
        ("mixtral", "quantization_config", {"quant_method": "mxfp4"}),
        ("olmo3", "rope_theta", 10000),
        ("phi3", "resid_pdrop", 0.1),
        ("phi3", "rope_scaling", {"type": "longrope", "short_factor": [1], "long_factor": [1]}),
        ("qwen3_5_moe_text", "mlp_only_layers", [0]),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("seed_oss", "residual_dropout", 0.1),
    ],
)
def test_a_setting_that_changes_the_maths_is_rejected_by_name(family, key, value):
    with pytest.raises(InputError, match=key):
        build_model(HFConfig(debug_hf_config(family) | {key: value}, "config.json"))


@pytest.mark.parametrize(
    ("family", "stored", "override"),
    [
        ("gpt_oss", {}, {"rope_scaling": None}),
        ("gpt_oss", {"experts_per_token": 4}, {"experts_per_token": 1}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "sparse"]}, {"first_k_dense_replace": 2}),
    ],
)
def test_an_override_that_would_have_no_effect_is_rejected(family, stored, override):
    with pytest.raises(InputError, match=next(iter(override))):
        build_model(HFConfig(debug_hf_config(family) | stored, "config.json", override))


def test_an_override_reaches_the_stored_keys_that_have_priority_over_it():
    original = "original_max_position_embeddings"
    stored = {"layer_types": ["full_attention"], original: 12, "rope_scaling": {"type": "longrope"}}
    values = HFConfig(stored, "config.json", {"full_attention_interval": 2, "rope_scaling": {original: 30}}).values
    assert "layer_types" not in values
    assert values[original] == 30


def test_freezing_a_router_freezes_an_expert_bias_that_is_stored_beside_it():
    model = build_model(HFConfig(debug_hf_config("minimax_m2"), "config.json"))
    biases = {name for name in model.trained_shapes if name.endswith("e_score_correction_bias")}
    assert biases
    assert biases.isdisjoint(freeze(model, ["gate"]).trained_shapes)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "smollm3"}, r"try xsp's transformers adapter.* For xsp train, write a family"),
        ({"model_type": "olmo2"}, "starting from that of olmo3"),
        (
            {"model_type": "lfm2", "layer_types": ["conv"]},
            r"one, write a family.* cannot split a model with conv layers",
        ),
        ({"model_type": "gemma2", "attn_logit_softcapping": 50.0}, "cannot split a model with attn_logit_softcapping"),
    ],
)
def test_an_unknown_family_is_told_its_nearest_route(config, words):
    with pytest.raises(InputError, match=words):
        build_model(HFConfig(config, "config.json"))
