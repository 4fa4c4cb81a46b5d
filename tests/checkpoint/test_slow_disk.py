"""Saving, verifying, loading and exporting report progress in small pieces, so the watchdog spares a slow disk."""

import hashlib

import numpy as np

from xsp.checkpoint.checksums import matches
from xsp.checkpoint.shards import WEIGHT, ShardWrite, write_rank_file
from xsp.hub.export import write_model
from xsp.hub.weights.reader import WeightReader
from xsp.io import progress
from xsp.io.safetensors import read_header


def marks_of(work, *arguments, **options):
    before = progress.marks()
    work(*arguments, **options)
    return progress.marks() - before


def test_one_large_tensor_gives_many_signs_of_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_CHUNK_BYTES", 40)
    monkeypatch.setattr("xsp.checkpoint.checksums._READ_SIZE", 40)
    monkeypatch.setattr("xsp.checkpoint.shards._boxes_of", lambda _: [("a", (1000,))])
    values, shard, file = np.ones(1000, np.float32), tmp_path / "shard", tmp_path / "model" / "model.safetensors"
    assert marks_of(write_rank_file, shard, [ShardWrite(WEIGHT, [], range(1000), lambda: [values])]) >= 100
    assert marks_of(matches, shard, hashlib.sha256(shard.read_bytes()).hexdigest()) >= 100
    assert marks_of(write_model, file.parent, {}, {"a": (1000,)}, [("a", values)], "float32", []) >= 100
    assert marks_of(write_model, tmp_path / "copy", {}, {}, [], "float32", [], copied=read_header(file)) >= 100
    assert marks_of(WeightReader([file], "model").read, "a")
