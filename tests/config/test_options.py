import dataclasses
import re

import pytest
from typer.main import get_command

from tests.config.loading import PATHS, rejection
from xsp.commands.main import app
from xsp.config import keys, spelling
from xsp.config.compat import options
from xsp.config.compat.mindformers.rules import TRANSLATED
from xsp.config.compat.option_table import TABLE

LLAMA_FACTORY = """model_name_or_path: m
trust_remote_code: true
lora_target: all
cutoff_len: 2048
save_steps: 500
report_to: none
adam_beta1: 0.9
adam_beta2: 0.99
hf_hub_token: secret
"""
VEOMNI = """model:
  model_path: m
  model_config: {num_hidden_layers: 2}
data: {train_path: d, eval_path: e}
train:
  seed: -1
  accelerator: {ulysses_size: 2, fsdp_config: {offload: true}}
  gradient_checkpointing: {enable: true, enable_reentrant: false}
"""


def test_every_option_is_rejected_with_a_key_that_exists_or_a_reason():
    assert len(options.OPTIONS) == len(TABLE), "a name is in two rows"
    assert {rule.key for rule in (*TABLE, *TRANSLATED.values())} - {None} <= keys.FIELDS.keys()
    for option in TABLE:
        typed = option.name.replace("*", "anything")
        if typed not in TRANSLATED:
            assert (option.key or option.how) in rejection(*PATHS, f"{typed}=4")


def test_every_key_in_a_hint_exists():
    hints = " ".join(option.how for option in TABLE)
    assert set(re.findall(rf"\b(?:{'|'.join(keys.SECTIONS)})\.\w+", hints)) <= keys.FIELDS.keys()


def test_the_options_of_transformers_exist_and_none_gets_a_guess_by_spelling():
    from transformers import TrainingArguments

    real = {field.name for field in dataclasses.fields(TrainingArguments)}
    of_version_4 = {"evaluation_strategy", "logging_dir", "overwrite_output_dir", "warmup_ratio"}
    assert {option.name for option in TABLE if "transformers" in option.trainers} <= real | of_version_4
    for name in real - options.OPTIONS.keys():
        assert not any(spelling.intended(f"{section}.{name}") for section in keys.SECTIONS), name
        assert not spelling.intended(name)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("parallel.sequence_parallel_size", "of ms-swift, XTuner. xsp's key is parallel.sp."),
        ("--context-parallel-size", "xsp's key is parallel.sp."),
        ("train.accumulative_counts", "xsp's key is train.global_batch. Multiply the value by dp"),
        ("save_steps", "xsp's key is output.save_every."),
        ("cutoff_len", "of LLaMA-Factory. xsp's key is data.seq_len."),
        ("report_to", "xsp's key is output.report_to."),
        ("optim.warmup_steps", "xsp's key is optim.warmup."),
        ("sp_size", "of XTuner. xsp's key is parallel.sp."),
        ("sharding_parallel_size", "of PaddleFormers. xsp's key is parallel.zero_group."),
        ("train.wandb.enable", "of VeOmni. xsp's key is output.report_to."),
        ("optim", "It has no equivalent. xsp's only optimizer is AdamW."),
        ("model", "must be a section with the keys path, init"),
        ("parallelism.tensor_parallel", "That is MindFormers' name for parallel.tp."),
    ],
)
def test_an_option_is_known_in_any_section_and_spelling(typed, advice):
    assert advice in rejection(*PATHS, f"{typed}=4")


def test_options_in_a_file_come_with_their_lines(tmp_path):
    (tmp_path / "job.yaml").write_text("use_varlen_attn: true\nfleet:\n  hybrid:\n    expert_parallel_degree: 8\n")
    _, first, second = rejection(str(tmp_path / "job.yaml"), *PATHS).splitlines()
    assert all(part in first for part in ("line 1", "XTuner", "data.isolate_documents"))
    assert all(part in second for part in ("line 4", "PaddleFormers", "parallel.ep"))


def test_a_whole_file_of_another_trainer_gets_one_summary(tmp_path):
    path = tmp_path / "sft.yaml"
    path.write_text(LLAMA_FACTORY)
    assert rejection(str(path), *PATHS).splitlines() == [
        f"{path} has 9 keys that xsp does not read.",
        "  Replace these with xsp's keys:",
        "    model_name_or_path -> model.path",
        "    lora_target -> lora.targets. Use Hugging Face's module names, or all-linear for all.",
        "    cutoff_len -> data.seq_len. A longer chat is an error, unless data.overlong is truncate or drop.",
        "    save_steps -> output.save_every. It is a number of steps, or 0 for no periodic checkpoints.",
        "    report_to -> output.report_to. List tensorboard, wandb, swanlab or mlflow. For none, leave it out.",
        "    adam_beta1, adam_beta2 -> optim.betas. Pass both betas, such as [0.9, 0.95].",
        "  These have no equivalent:",
        "    trust_remote_code: xsp never runs a model's own code.",
        "  xsp does not know these:",
        "    hf_hub_token",
    ]


def test_nested_keys_are_read_with_their_sections_and_not_as_mindformers(tmp_path):
    (tmp_path / "sft.yaml").write_text(VEOMNI)
    said = rejection(str(tmp_path / "sft.yaml"), *PATHS)
    assert dict(re.findall(r"(\S+) -> (\w+\.\w+)", said)) == {
        "model.model_path": "model.path",
        "model.model_config.num_hidden_layers": "model.overrides",
        "data.train_path": "data.path",
        "train.accelerator.ulysses_size": "parallel.sp",
        "train.gradient_checkpointing.enable": "train.recompute",
        "train.accelerator.fsdp_config.offload": "optim.offload",
    }
    assert "line 6: train.seed is -1" in said


def test_a_nested_option_as_a_flag_gets_its_key(capsys):
    with pytest.raises(SystemExit):
        app(["train", "--train.accelerator.ulysses_size", "4", "--data.seq_lenn=8"], prog_name="xsp")
    said = capsys.readouterr().err
    assert "of VeOmni. xsp's key is parallel.sp." in said
    assert "The nearest known key is 'data.seq_len'." in said


@pytest.mark.parametrize("command", ["train", "check"])
def test_all_flags_of_a_pasted_command_line_are_answered(command, capsys):
    with pytest.raises(SystemExit) as stop:
        app([command, "--tensor-model-parallel-size", "4", "--bf16", "--lora_rank=8"], prog_name="xsp")
    said = capsys.readouterr().err
    assert stop.value.code == 2
    assert all(f"xsp's key is {key}." in said for key in ("parallel.tp", "train.dtype", "lora.rank"))


@pytest.mark.parametrize("typed", [["--data.seq_len", "8"], ["--data.seq_len=8"]])
def test_a_key_typed_as_a_flag_is_shown_its_spelling(typed, capsys):
    with pytest.raises(SystemExit) as stop:
        app(["train", *typed], prog_name="xsp")
    assert stop.value.code == 2
    assert "Write data.seq_len=VALUE, with no dashes." in capsys.readouterr().err


def test_no_flag_of_xsp_is_mistaken_for_another_trainers():
    flags = [flag for command in get_command(app).commands.values() for one in command.params for flag in one.opts]
    assert "--world" in flags
    assert not list(filter(options.named, flags))
