"""Block-scaled FP8 copies of a checkpoint, made with torch, and what they stand for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

BLOCK = (5, 7)
"""It divides hardly any size, and no rank's part starts at a block's edge."""
CONFIG = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": list(BLOCK)}


def quantize(weight):
    """The bytes, the scales, and the float32 matrix that those two mean."""
    (rows, columns), codes, meant = BLOCK, weight.to(torch.float8_e4m3fn), weight.float().clone()
    scales = torch.empty(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            box = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
            scales[row, column] = scale = weight[box].float().abs().max() / 448
            codes[box] = (weight[box].float() / scale).to(torch.float8_e4m3fn)
            meant[box] = codes[box].float() * scale
    return codes, scales, meant


def rewritten(source, folder, tensors, **config):
    """A copy of the checkpoint, with other tensors and settings."""
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def copies(source, folder):
    """The folders of a checkpoint whose projections are in FP8, and of the same values in plain tensors."""
    stored, plain = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [name for name in stored if "_proj" in name and stored[name].ndim == 2]:
        stored[name], stored[f"{name}_scale_inv"], plain[name] = quantize(stored[name])
    return (
        rewritten(source, folder / "fp8", stored, quantization_config=CONFIG),
        rewritten(source, folder / "plain", plain),
    )
