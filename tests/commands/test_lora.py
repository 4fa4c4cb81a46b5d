import json
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.commands.adapters import amend, finish, logits, prepared, save_adapter, train
from tests.commands.jobs import DOCUMENTS, XSP, read_metrics, succeed
from tests.support import fp8, reference
from xsp.commands.export import export
from xsp.commands.main import app
from xsp.config.load import load
from xsp.errors import InputError, XspError
from xsp.run.run_dir import RunDir

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("error:.*missing adapter")]


@pytest.fixture(autouse=True)
def here(job, tmp_path, monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")
    monkeypatch.chdir(tmp_path)


def base(folder="model", **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def loaded(folder, kind=AutoModelForCausalLM):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model


def rejection(action, *arguments, **options):
    with pytest.raises(InputError) as caught:
        action(*arguments, **options)
    return str(caught.value)


@pytest.mark.slow
def test_two_tp_ranks_continue_from_pefts_adapter_and_peft_loads_and_merges_the_result(job, tmp_path, train_here):
    model = reference.checkpoint("qwen2")
    start = save_adapter(base(model), "start")
    job += [f"model.path={model}", "lora.path=start"]
    result = succeed([*XSP, "train", *job, "parallel.tp=2"])
    count = sum(weight.numel() for name, weight in start.named_parameters() if "lora_" in name)
    assert "2 ranks (tp 2)" in result.stdout
    assert f"rank 3, alpha 5, on 14 modules: {count:,} trainable parameters" in result.stdout

    documents = [{"input_ids": ids} for ids in DOCUMENTS]
    losses = [line["loss"] for line in read_metrics(tmp_path / "run")]
    trained = AutoPeftModelForCausalLM.from_pretrained("run/final", is_trainable=True)
    assert losses[0] == pytest.approx(reference.backward(start, documents), rel=1e-5)
    assert losses[0] > losses[2] > reference.backward(trained, documents)

    with pytest.raises(SystemExit, match="0"):
        app(["export", "run", "merged", "--merge"])
    torch.testing.assert_close(loaded("merged").state_dict(), trained.merge_and_unload().state_dict())
    status, out, _ = train_here("run/resolved.yaml")
    assert (status, "already finished" in out, "The adapter is in" in out) == (0, True, True)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
        {"target_modules": ["lm_head", "v_proj"]},
    ],
    ids=str,
)
def test_an_adapter_comes_out_as_it_went_in_and_merges_to_the_same_function(job, options):
    model = reference.checkpoint("qwen2", tie_word_embeddings=True)
    wanted = logits(save_adapter(base(model), "start", **options))
    finish([*job, f"model.path={model}", "lora.path=start"])
    export("run", "adapter")
    export("run", "merged", merged=True)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base(model), "adapter")), wanted)
    torch.testing.assert_close(logits(merged := loaded("merged")), wanted)
    assert merged.config.tie_word_embeddings == ("lm_head" not in options.get("target_modules", ()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_merge_keeps_the_bases_dtype_and_rounds_as_peft_does(job, monkeypatch, dtype):
    monkeypatch.setattr("xsp.run.merge._CHUNK_ELEMENTS", 5 * 24)
    base(dtype=dtype).save_pretrained("half")
    wanted = save_adapter(base("half"), "start").merge_and_unload().state_dict()
    finish([*job, "model.path=half", "lora.path=start"])
    export("run", "merged", merged=True)
    torch.testing.assert_close(loaded("merged").state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_a_new_adapter_merges_to_the_base_that_the_run_had(job, tmp_path, init):
    job += [f"model.path={reference.checkpoint('qwen2')}", f"model.init={init}", "model.overrides.num_hidden_layers=1"]
    finish([*job, "train.seed=3", "output.dir=full"])
    finish([*job, "train.seed=3", "lora.rank=2", "lora.targets=q_proj"])
    export("run", "merged", merged=True)
    export("full", "plain", merged=True)
    torch.testing.assert_close(loaded("merged").state_dict(), loaded("plain").state_dict(), rtol=0, atol=0)
    options = json.loads((tmp_path / "run/final/adapter_config.json").read_text())
    assert options["target_modules"] == ["model.layers.0.self_attn.q_proj"]
    assert (options["base_model_name_or_path"] is None) == (init == "random")


@pytest.fixture
def multimodal(job, tmp_path):
    text = reference.SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("vl")
    extra = {"mtp.layers.0.self_attn.q_proj.weight": torch.randn(3, 3).bfloat16()}
    save_file(load_file("vl/model.safetensors") | extra, "vl/model.safetensors", {"format": "pt"})
    (tmp_path / "vl/preprocessor_config.json").write_text("{}")
    job.append("model.path=vl")
    return transformers.Qwen3_5ForConditionalGeneration


def assert_carried(folder):
    written = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    kept = {name: tensor for name, tensor in load_file("vl/model.safetensors").items() if "language_model" not in name}
    del kept["lm_head.weight"]
    torch.testing.assert_close({name: written[name] for name in kept}, kept, rtol=0, atol=0)
    assert (folder / "preprocessor_config.json").exists()


@pytest.mark.parametrize("text_only", [False, True])
def test_qwen3_5_accepts_an_adapter_of_either_class_and_exports_a_multimodal_one(job, tmp_path, multimodal, text_only):
    wanted = logits(save_adapter(base("vl") if text_only else multimodal.from_pretrained("vl"), "start"))
    finish([*job, "lora.path=start"])
    adapted = PeftModel.from_pretrained(multimodal.from_pretrained("vl"), "run/final")
    assert not [name for name, _ in adapted.named_parameters() if "visual" in name and "lora_" in name]
    export("run", "merged", merged=True)
    for model in (adapted, loaded("merged", multimodal)):
        torch.testing.assert_close(logits(model), wanted)
    assert_carried(tmp_path / "merged")
    with pytest.raises(ValueError, match="not found in the base model"):
        AutoPeftModelForCausalLM.from_pretrained("run/final")


def test_whole_modules_of_a_resized_multimodal_model_are_not_matched_in_its_vision_tower(job, multimodal):
    train([*job, "lora={rank: 2, also_train: [norm, embed_tokens]}", "model.overrides.vocab_size=99"])
    export("run", "merged", merged=True)
    (model := multimodal.from_pretrained("vl")).resize_token_embeddings(99)
    wanted = logits(loaded("merged", multimodal))
    torch.testing.assert_close(logits(PeftModel.from_pretrained(model, "run/final")), wanted)


def test_a_trained_vision_adapter_is_not_dropped(job, multimodal):
    save_adapter(multimodal.from_pretrained("vl"), "start", unused="nothing")
    assert "holds model.visual.blocks.0" in rejection(prepared, [*job, "lora.path=start"])


def test_a_full_export_carries_the_vision_tower_in_its_own_dtype(job, tmp_path, multimodal):
    finish([*job, "train.dtype=bfloat16"])
    assert_carried(tmp_path / "run/final")
    assert loaded("run/final", multimodal).config.text_config.dtype == torch.bfloat16


def test_fp8_tensors_that_pass_through_are_dequantized(job, tmp_path, multimodal):
    stored, plain = fp8.copies(tmp_path / "vl", tmp_path)
    finish([*job, f"model.path={stored}", "output.dir=full"])
    finish([*job, f"model.path={stored}", "lora.rank=2"])
    export("run", "merged", merged=True)
    for folder in (tmp_path / "full/final", tmp_path / "merged"):
        written = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        torch.testing.assert_close(written, load_file(plain / "model.safetensors"), rtol=0, atol=0)


def test_a_text_only_checkpoint_may_have_the_multimodal_names(job, multimodal):
    base("vl").save_pretrained("text")
    wanted = logits(save_adapter(base("text"), "start"))
    finish([*job, "model.path=text", "lora.path=start"])
    export("run", "merged", merged=True)
    for model in (AutoPeftModelForCausalLM.from_pretrained("run/final"), loaded("merged")):
        torch.testing.assert_close(logits(model), wanted)


@pytest.fixture
def start(job, tmp_path):
    save_adapter(base(), "start", target_modules=["q_proj", "v_proj"])
    job.append("lora.path=start")
    return tmp_path / "start"


def test_each_option_that_changes_the_maths_is_rejected_by_name(job, start):
    lacking = {
        "use_dora": True,
        "bias": "all",
        "lora_bias": True,
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 1]],
        "trainable_token_indices": [0],
        "task_type": "SEQ_CLS",
        "from_a_later_peft": 2,
    }
    amend(start / "adapter_config.json", **lacking)
    said = rejection(prepared, job)
    assert [name for name, value in lacking.items() if f" {name} is {json.dumps(value)}" not in said] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"r": 4}, "is [3, 24], expected [4, 24]"),
        ({"rank_pattern": {"q_proj": 2}}, "has a rank_pattern or an alpha_pattern for model.layers.0.self_attn.q_proj"),
        ({"alpha_pattern": {"q_proj": 2}}, "supports them only for stacked experts"),
        ({"r": "3"}, 'r is "3"'),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
    ],
)
def test_an_adapters_config_must_describe_its_factors(job, start, change, words):
    amend(start / "adapter_config.json", **change)
    assert words in rejection(prepared, job)


def test_an_adapters_tensors_are_all_used_or_rejected(job, start):
    file = start / "adapter_model.safetensors"
    factors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    one = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
    embedding, head = (
        "base_model.model.model.embed_tokens.lora_embedding_A",
        "base_model.model.lm_head.base_layer.weight",
    )
    cases = {
        f"Missing: {one}": {name: tensor for name, tensor in factors.items() if name != one},
        "does not adapt embeddings": factors | {embedding: torch.ones(3, 40)},
        "holds model.norm.weight": factors | {"base_model.model.model.norm.weight": torch.ones(24)},
        "contains its own lm_head.weight": factors | {head: torch.ones(40, 24)},
        "holds no LoRA factor": {},
    }
    for words, tensors in cases.items():
        save_file(tensors, file)
        assert words in rejection(prepared, job)
    file.rename(start / "adapter_model.bin")
    assert "To convert adapter_model.bin" in rejection(prepared, job)


def test_only_settings_that_contradict_the_adapter_are_rejected(job, start):
    own = prepared(job).config
    assert (own.lora.rank, own.lora.alpha, own.lora.targets) == (3, 5, ("q_proj", "v_proj"))
    assert prepared([*job, "lora.rank=3", "lora.alpha=5", "lora.targets=.*[qv]_proj"]).config == own
    assert rejection(prepared, [*job, "lora={rank: 0, alpha: 16, targets: all-linear}"]).splitlines()[1:-1] == [
        "- lora.rank is 0, and the adapter's is 3",
        "- lora.alpha is 16, and the adapter's is 5",
        "- lora.targets matches model.layers.0.mlp.down_proj, which the adapter lacks",
    ]
    RunDir(own, "digest").begin("torch-cpu", {})
    assert prepared(["run/resolved.yaml"]).config == load(["run/resolved.yaml"]) == own


def test_an_adapter_is_found_in_the_hubs_cache(job, start, tmp_path, monkeypatch):
    cached, commit = tmp_path / "cache/models--owner--adapter", "a" * 40
    shutil.copytree(start, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert prepared([*job, "lora.path=owner/adapter"]).config.lora.path == "owner/adapter"
    assert "HF_HUB_OFFLINE" in rejection(prepared, [*job, "lora.path=owner/other"])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("lora.alpha=16", "lora.alpha is set, but lora.rank is not"),
        ("lora={rank: 2, targets: [query]}", "'query'"),
        ("lora.path=./absent", "there is no folder"),
        ("lora.path=model", "has no adapter_config.json"),
        ("parallel.tp=2", "parallel.tp can be 1, 3"),
    ],
)
def test_lora_and_tp_are_rejected_before_the_data_is_read(job, train_here, setting, words):
    status, _, errors = train_here(*job, setting, "data.path=absent.jsonl")
    assert (status, words in errors) == (2, True), errors


def test_rank_0_turns_a_files_lora_off(job):
    assert prepared([*job, "lora={rank: 8, alpha: 32}", "lora.rank=0"]).config == prepared(job).config


def test_export_rejects_what_it_cannot_write_and_changes_nothing(job, start, tmp_path):
    finish(job)
    before = sorted(tmp_path.rglob("*"))
    assert "already contains" in rejection(export, "run", "model", merged=True)
    assert "is inside" in rejection(export, "run", "run/final/copy")
    assert f"Did you mean {tmp_path / 'run'}?" in rejection(export, "run/final", "out")
    assert "does not exist" in rejection(export, "absent", "out")
    assert "OUT_DIR is empty" in rejection(export, "run", "")
    assert "needs --merge" in rejection(export, "run", "out", base="model")
    assert sorted(tmp_path.rglob("*")) == before
    (tmp_path / "run/final/adapter_model.safetensors").write_bytes(b"")
    assert "damaged" in rejection(export, "run", "out")
    shutil.rmtree("run/final")
    assert "has not finished" in rejection(export, "run", "out")


def test_a_merge_that_is_not_finite_writes_nothing(job, start, tmp_path):
    finish(job)
    amend(tmp_path / "run/final/adapter_config.json", lora_alpha=1e40)
    with pytest.raises(XspError, match="not finite"):
        export("run", "merged", merged=True)
    assert not [*tmp_path.glob("merged"), *tmp_path.glob(".xsp*")]


@pytest.mark.parametrize("lora", ["lora.rank=2", "lora.path=start"])
def test_a_base_that_has_changed_in_its_place_is_not_merged_into(job, tmp_path, lora):
    save_adapter(base(), "start")
    finish([*job, lora])
    file = tmp_path / "model/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    assert "not the model that the run started from" in rejection(export, "run", "merged", merged=True)
    assert not (tmp_path / "merged").exists()


def test_a_moved_base_is_named_and_merges_with_no_framework(job, start, tmp_path):
    finish(job)
    (tmp_path / "model").rename("moved")
    assert "--base" in rejection(export, "run", "merged", merged=True)
    result = succeed([*XSP, "export", "run", "merged", "--merge", "--base", "moved"], PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"numpy", "torch", "mindspore", "transformers", "peft"} == {"numpy"}
    assert (tmp_path / "merged/model.safetensors").exists()
