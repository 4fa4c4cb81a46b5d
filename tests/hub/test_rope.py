import copy

import numpy as np
import pytest
from transformers import GlmConfig, LlamaConfig
from transformers.models.glm.modeling_glm import GlmRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from xsp.errors import InputError
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.config.rope import read_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALINGS = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 3.0},
    LLAMA3,
    LLAMA3 | {"factor": 6, "high_freq_factor": 5.5, "original_max_position_embeddings": 5000},
    LLAMA3 | {"high_freq_factor": 1.0},
    YARN,
    {"type": "yarn", "factor": 2.5},
    YARN | {"factor": None},
    YARN | {"attention_factor": 0.9},
    YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.5},
    YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
    YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False},
    YARN | {"truncate": None, "beta_fast": None},
]


def old(scaling, theta=5e5):
    return {"max_position_embeddings": 131072, "rope_theta": theta, "rope_scaling": scaling}


def new(scaling, theta=5e5):
    return {"max_position_embeddings": 131072, "rope_parameters": scaling | {"rope_theta": theta}}


def assert_as_transformers(rope, config, dim):
    reference = LlamaRotaryEmbedding(LlamaConfig(head_dim=dim, **copy.deepcopy(config)))
    expected = reference.inv_freq.numpy()
    assert rope.frequencies.dtype == np.float32
    np.testing.assert_array_max_ulp(rope.frequencies, expected, 2)
    # torch's vectorised power is itself a bit off for about one value in a hundred, depending on the processor.
    assert np.count_nonzero(rope.frequencies != expected) <= 1
    assert rope.scale == pytest.approx(reference.attention_scaling, rel=1e-12)


@pytest.mark.parametrize("spelling", [old, new])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_frequencies_are_those_of_transformers(spelling, scaling):
    for dim, theta in [(16, 10000), (64, 1e5), (80, 1e7), (128, 5e5), (128, 1e6)]:
        config = spelling(scaling, theta)
        assert_as_transformers(read_rope(HFConfig(config, "config.json"), dim), config, dim)


def test_the_family_gives_the_default_theta():
    np.testing.assert_allclose(read_rope(HFConfig({}, "config.json"), 4, 100.0).frequencies, [1, 0.1])


def test_an_original_length_beside_the_section_wins():
    config = old(YARN) | {"original_max_position_embeddings": 2048}
    assert_as_transformers(read_rope(HFConfig(config, "config.json"), 64), config, 64)


@pytest.mark.parametrize("spelling", [old, new])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 1e6}, old(LLAMA3, 1e6)),
        ({"rope_parameters": {"rope_theta": 1e6}}, old(LLAMA3, 1e6)),
        ({"rope_scaling": YARN}, old(YARN)),
        ({"rope_parameters": YARN | {"rope_theta": 1e6}}, old(YARN, 1e6)),
        ({"rope_scaling": {"factor": 32.0}}, old(LLAMA3 | {"factor": 32.0})),
        ({"rope_scaling": None}, old(None)),
        ({"rope_parameters": None}, old(None)),
    ],
)
def test_an_override_of_the_old_or_the_new_rope_keys_takes_effect_here_and_in_the_export(spelling, overrides, meant):
    settings = HFConfig(spelling(LLAMA3), "config.json", overrides)
    rope = read_rope(settings, 64)
    settings.finish()
    assert_as_transformers(rope, meant, 64)
    assert_as_transformers(rope, settings.values, 64)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (old({"type": "su", "factor": 2.0}), 'type is "su"'),
        (new({"rope_type": "longrope"}), "short_factor is missing"),
        (old(YARN | {"finetuned": True}), "finetuned is true"),
        (old({"factor": 2.0}), "factor is 2.0"),
        (old({"type": "linear"}), "factor is missing"),
        (old({"type": "linear", "factor": 0}), "factor is 0"),
        (old(YARN | {"type": "linear"}), "must agree"),
        (old("yarn"), "must be a mapping"),
        (old(None, theta=0), "rope_theta is 0"),
        (new({"partial_rotary_factor": 0.25}), "partial_rotary_factor is 0.25"),
        (new({"full_attention": {"rope_theta": 1e4}}), "full_attention is"),
        (new({}) | {"rope_scaling": YARN}, "rope_theta may be 500000.0 or 10000.0"),
        (new({}) | {"rope_theta": 1e6}, "disagree"),
    ],
)
def test_what_is_unsupported_or_ambiguous_is_rejected_by_name(config, message):
    with pytest.raises(InputError, match=message):
        read_rope(HFConfig(config, "config.json"), 64)


def test_an_odd_head_is_rejected():
    with pytest.raises(InputError, match="even head_dim"):
        read_rope(HFConfig({}, "config.json"), 7)


@pytest.mark.parametrize(
    ("config", "pairs"),
    [
        (old(None), 16),
        (old(YARN) | {"partial_rotary_factor": 0.25}, 8),
        (new(LLAMA3 | {"partial_rotary_factor": 0.75}), 24),
        (new({"partial_rotary_factor": 1.0}) | {"partial_rotary_factor": 0.5}, 32),
    ],
)
def test_a_family_may_apply_rope_to_part_of_a_head(config, pairs):
    settings = HFConfig(config, "config.json")
    rope = read_rope(settings, 64, partial=0.5)
    settings.finish()
    assert len(rope.frequencies) == pairs
    expected = GlmRotaryEmbedding(GlmConfig(head_dim=64, **copy.deepcopy(config))).inv_freq.numpy()
    np.testing.assert_array_max_ulp(rope.frequencies, expected, 2)


@pytest.mark.parametrize("share", [0, 0.01, 0.05, 1.5, "half"])
def test_a_partial_rotary_factor_that_splits_a_pair_is_rejected(share):
    with pytest.raises(InputError, match="partial_rotary_factor is"):
        read_rope(HFConfig({"partial_rotary_factor": share}, "config.json"), 64, partial=0.5)


def test_multimodal_sections_change_nothing_and_only_some_families_accept_them():
    settings = HFConfig(new({"mrope_section": [11, 11, 10], "mrope_interleaved": True}), "config.json")
    assert_as_transformers(read_rope(settings, 64, mrope=True), new({}), 64)
    with pytest.raises(InputError, match="mrope_section is"):
        read_rope(settings, 64)
