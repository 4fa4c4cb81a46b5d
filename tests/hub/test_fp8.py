import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import fp8, layouts, reference
from tests.support.experts import deepseek
from tests.support.folders import opened
from tests.support.jobs import documents
from xsp.errors import InputError
from xsp.hub.weights import reader

UP = "model.layers.0.mlp.up_proj.weight"
SCALE = f"{UP}_scale_inv"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return fp8.copies(reference.checkpoint(), tmp_path_factory.mktemp("llama"))


def test_any_slice_equals_that_slice_of_the_full_dequantized_matrix(llama):
    stored, full = opened(llama[0]), load_file(llama[1] / "model.safetensors")[UP].numpy()
    parts = [slice(None), slice(0, 5), slice(4, 15), slice(7, 8), slice(29, 99), slice(3, 3), slice(30, 2, -4)]
    for index in [(), *((part,) for part in parts), *((rows, columns) for rows in parts for columns in parts)]:
        np.testing.assert_array_equal(stored.read(UP, index), full[index], strict=True)


def test_a_slice_reads_only_its_own_bytes_and_scales(llama, monkeypatch):
    stored, read, asked = opened(llama[0]), reader.read_part, {}
    monkeypatch.setattr(reader, "read_part", lambda tensor, at: read(tensor, asked.setdefault(tensor.dtype, at)))
    stored.read(UP, (slice(9, 15), slice(14, 22)))
    assert asked == {"F8_E4M3": (slice(9, 15), slice(14, 22)), "F32": (slice(1, 3), slice(2, 4))}


def test_every_byte_means_what_it_does_in_torch_and_scales_may_have_16_bits(tmp_path):
    codes, scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn), torch.tensor([[0.3]]).bfloat16()
    save_file({"w": codes.reshape(2, 128), "w_scale_inv": scales}, tmp_path / "w")
    found = reader.WeightReader([tmp_path / "w"], "w", (128, 128)).read("w")
    np.testing.assert_array_equal(found.ravel(), (codes.float() * scales.float()).numpy().ravel())


def test_an_fp8_checkpoint_trains_as_its_dequantized_copy_does_in_transformers(ranks, tmp_path):
    (folder, plain), step = fp8.copies(deepseek(), tmp_path), [documents(17, 1, 6), documents(9, seed=1)]
    cases = [layouts.Case(folder, [step], (layout,)) for layout in ("parallel.tp=2", "parallel.zero=3")]
    layouts.assert_all_equal(ranks, 2, cases, lambda case: reference.gradients(plain, [step]))


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        ({SCALE: None}, fp8.CONFIG, f"{SCALE} is missing"),
        ({SCALE: torch.ones(5, 10)}, fp8.CONFIG, f"{SCALE} is [5, 10], expected [10, 5] for blocks of 5 x 7"),
        ({SCALE: torch.ones(10, 5, dtype=torch.uint8)}, fp8.CONFIG, f"{SCALE} is U8"),
        ({UP: torch.ones(48, 32)}, fp8.CONFIG, f"not part of the model: {SCALE}"),
        ({UP: torch.ones(48, 32).to(torch.float8_e5m2)}, fp8.CONFIG, f"{UP} is F8_E5M2"),
        ({"model.norm.weight": torch.ones(32).to(torch.float8_e4m3fn)}, fp8.CONFIG, "only matrices have blocks"),
        ({}, None, "is FP8, but config.json has no quantization_config"),
        ({}, fp8.CONFIG | {"fmt": "e5m2"}, "the only supported quantization is fp8 in e4m3"),
        ({}, fp8.CONFIG | {"weight_block_size": None}, "with a weight_block_size"),
        ({}, fp8.CONFIG | {"weight_block_size": [128, 0]}, "with a weight_block_size"),
        ({}, fp8.CONFIG | {"quant_method": "fbgemm_fp8"}, "Use the unquantized checkpoint"),
    ],
)
def test_what_cannot_be_dequantized_is_rejected_from_the_headers(llama, tmp_path, monkeypatch, change, config, words):
    tensors = {
        name: new for name, new in (load_file(llama[0] / "model.safetensors") | change).items() if new is not None
    }
    monkeypatch.delattr(reader, "read_part")
    with pytest.raises(InputError, match=re.escape(words)):
        opened(fp8.rewritten(llama[0], tmp_path / "model", tensors, quantization_config=config))


def test_plain_weights_may_keep_the_config_of_the_fp8_ones_that_they_came_from(llama, tmp_path):
    tensors = load_file(llama[1] / "model.safetensors")
    np.testing.assert_array_equal(opened(fp8.rewritten(llama[0], tmp_path / "model", tensors)).read(UP), tensors[UP])


def test_an_override_does_not_change_how_weights_are_stored(llama):
    assert opened(llama[0], quantization_config=None, num_hidden_layers=1).read(UP).dtype == np.float32
    with pytest.raises(InputError, match="cannot change how weights are stored"):
        opened(llama[0], quantization_config=fp8.CONFIG | {"weight_block_size": [5, 8]})


def test_a_header_that_miscounts_an_fp8_tensors_bytes_is_damaged(tmp_path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [2, 3], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(InputError, match="w has 4 bytes"):
        reader.WeightReader([tmp_path / "w"], "w", fp8.BLOCK)
