import json
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3Config

from xsp.errors import InputError, ShapeError
from xsp.families import build_model, debug_hf_config
from xsp.hub import export
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.export import exported_config, write_model
from xsp.hub.export_files.copied import aux_files_of
from xsp.hub.source import locate
from xsp.io.safetensors import read_header

SHAPES = {"a": (2, 3), "b": (2, 3)}


def filled(value):
    return ((name, np.full(shape, value, np.float32)) for name, shape in SHAPES.items())


def write(folder, tensors, aux_files=()):
    write_model(folder, {"model_type": "llama"}, SHAPES, tensors, "float32", aux_files)


def debug_model(family):
    return build_model(HFConfig(debug_hf_config(family), "config.json"))


def value_in(folder):
    return locate(str(folder)).weights().read("b")[0, 0]


@pytest.mark.parametrize(("dtype", "file_bytes"), [("float32", 10**9), ("bfloat16", 1000)])
def test_transformers_loads_the_export_with_its_overrides(tmp_path, monkeypatch, dtype, file_bytes):
    monkeypatch.setattr(export, "_MAX_FILE_BYTES", file_bytes)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    config = Qwen3Config(num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1, dtype="float16", **sizes)
    settings = HFConfig(config.to_dict(), "config.json", {"num_hidden_layers": 2})
    state = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).state_dict()
    state = {name: tensor for name, tensor in state.items() if "layers.2." not in name}
    kind = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}[dtype]
    tensors = ((name, np.asfortranarray(tensor.float().numpy().astype(kind))) for name, tensor in state.items())
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}

    write_model(
        tmp_path / "final", exported_config(debug_model("qwen3"), settings.values, dtype), shapes, tensors, dtype, []
    )

    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict(), state, rtol=0, atol=0
    )
    assert (tmp_path / "final/model.safetensors.index.json").exists() == (file_bytes == 1000)
    assert locate(str(tmp_path / "final")).weights().shapes == shapes
    assert json.loads((tmp_path / "final/config.json").read_text())["torch_dtype"] == dtype


def test_a_tensor_is_released_before_the_next_is_made(tmp_path):
    made = []

    def make(shape):
        assert all(reference() is None for reference in made)
        array = np.zeros(shape, np.float32)
        made.append(weakref.ref(array))
        return array

    write(tmp_path / "final", ((name, make(shape)) for name, shape in SHAPES.items()))
    assert len(made) == 2


def test_a_model_is_replaced_completely_even_when_its_own_files_are_the_aux_files(tmp_path):
    final = tmp_path / "final"
    write(final, filled(1))
    (final / "tokenizer.json").write_text("kept")
    (final / "stale.safetensors").touch()
    write(final, filled(2), [final / "tokenizer.json"])
    assert value_in(final) == 2
    assert (final / "tokenizer.json").read_text() == "kept"
    assert {path.name for path in tmp_path.rglob("*")} == {
        "final",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }


def test_linked_aux_files_become_files(tmp_path):
    (tmp_path / "blob").write_text("text")
    (tmp_path / "merges.txt").symlink_to("blob")
    write(tmp_path / "final", filled(1), [tmp_path / "merges.txt"])
    (tmp_path / "blob").unlink()
    assert (tmp_path / "final/merges.txt").read_text() == "text"


def test_an_interrupted_export_leaves_the_older_model(tmp_path):
    def interrupted():
        yield next(filled(2))
        raise KeyboardInterrupt

    write(tmp_path / "final", filled(1))
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "final", interrupted())
    assert value_in(tmp_path / "final") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["final"]


def test_a_model_set_aside_by_a_killed_export_is_not_lost(tmp_path):
    write(tmp_path / ".final.old", filled(1))
    write(tmp_path / ".final.partial", filled(2))
    with pytest.raises(ShapeError):
        write(tmp_path / "final", [])
    assert value_in(tmp_path / "final") == 1


@pytest.mark.parametrize(
    "tensors",
    [
        list(filled(1))[::-1],
        list(filled(1))[:1],
        [*filled(1), *filled(1)],
        [(name, array.T) for name, array in filled(1)],
        [(name, array.astype(np.float64)) for name, array in filled(1)],
    ],
)
def test_tensors_that_are_not_as_declared_write_nothing(tmp_path, tensors):
    with pytest.raises(ShapeError):
        write(tmp_path / "final", tensors)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_not_a_model_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a model"):
        write(tmp_path, filled(1))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def source_with(folder, config, files=()):
    folder.mkdir()
    for name, text in {"config.json": json.dumps(config), **dict(files)}.items():
        (folder / name).write_text(text)
    return locate(str(folder))


def test_copied_tensors_keep_their_bits_and_dtypes_and_are_aligned(tmp_path):
    source = source_with(tmp_path / "base", {"text_config": {"dtype": "bfloat16"}})
    kept = {
        "half": torch.tensor([float("nan"), -0.0, 1.5], dtype=torch.bfloat16),
        "long": torch.tensor(2**40 + 1),
        "none": torch.zeros(0, 3),
    }
    save_file(kept, tmp_path / "base/model.safetensors")
    copied = dict(sorted(read_header(tmp_path / "base/model.safetensors").items()))

    config = exported_config(debug_model("qwen3"), source.config, "float32")
    write_model(tmp_path / "final", config, SHAPES, filled(1), "float32", [], copied)

    files = list((tmp_path / "final").glob("*.safetensors"))
    written = {name: tensor for file in files for name, tensor in load_file(file).items()}
    torch.testing.assert_close({name: written[name] for name in kept}, kept, rtol=0, atol=0, equal_nan=True)
    final = locate(str(tmp_path / "final"))
    assert [read_header(file)["long"].start % 8 for file in files if "long" in read_header(file)] == [0]
    assert (final.config["text_config"]["dtype"], value_in(tmp_path / "final")) == ("float32", 1)


@pytest.mark.parametrize("family", ["chatglm", "llama"])
def test_code_is_copied_unrun_only_for_a_model_or_a_tokenizer_that_needs_it(tmp_path, family):
    auto_map = {"AutoModel": "modeling.Model", "AutoConfig": "owner/name--other.Config", "Odd": "../outside.Model"}
    code = {
        "modeling.py": "raise SystemExit\nfrom .configuration import Config\ndef f():\n    from .quantization import q",
        "configuration.py": "from .modeling import Model\nfrom .absent import name",
        "quantization.py": "",
        "tokenization.py": "",
    }
    tokenizer = json.dumps({"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", None]}})
    files = {**code, "tokenizer_config.json": tokenizer, "my_script.py": "", "other.py": ""}
    source = source_with(tmp_path / "base", {"model_type": family, "auto_map": auto_map}, files)

    model = debug_model(family)
    config = exported_config(model, source.config, "float32")
    write_model(tmp_path / "final", config, SHAPES, filled(1), "float32", aux_files_of(source, model))

    copies = {file.name: file.read_text() for file in (tmp_path / "final").glob("*.py")}
    kept = locate(str(tmp_path / "final")).config.get("auto_map")
    assert (copies, kept) == ((code, auto_map) if family == "chatglm" else ({"tokenization.py": ""}, None))


def test_deepseeks_export_declares_no_mtp_layer():
    values = {"num_nextn_predict_layers": 1, "num_mtp_layers": 1}
    config = exported_config(debug_model("deepseek_v3"), values, "float32")
    assert config == {"num_nextn_predict_layers": 0, "dtype": "float32", "torch_dtype": "float32"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_file_with_a_bom_is_exported_as_plain_utf8(tmp_path, encoding):
    files = [tmp_path / "tokenizer_config.json", tmp_path / "tokenizer.model"]
    for file in files:
        file.write_text('{"eos_token": "灯"}', encoding)
    write(tmp_path / "final", filled(1), files)
    assert (tmp_path / "final/tokenizer_config.json").read_bytes() == '{"eos_token": "灯"}'.encode()
    assert (tmp_path / "final/tokenizer.model").read_bytes() == files[1].read_bytes()
