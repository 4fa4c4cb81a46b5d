"""The commands, flags, config keys, environment variables and entry point groups."""

import json

import pytest

import xsp
from tests.released.commands import HERE, JOB, command_of, expected, json_of, read_json

CONFIG = expected("config")


def describe_parameters(command):
    """Describe each flag by its spelling, and each positional argument by its position."""
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    described = {}
    for parameter in command.params:
        default = parameter.default if isinstance(parameter.default, int | float | str) else None
        values = 0 if getattr(parameter, "is_flag", False) else parameter.nargs
        facts = {"values": values, "repeats": parameter.multiple, "required": parameter.required, "default": default}
        names = [f"argument {arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        described |= dict.fromkeys(names, facts)
    return described


def find_command(name):
    module, _, subcommand = name.partition(" ")
    return command_of(module).commands[subcommand] if subcommand else command_of(module)


def as_arguments(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


@pytest.mark.parametrize(("name", "released"), expected("commands").items())
def test_a_command_keeps_its_flags_and_requires_no_new_one(name, released):
    now = describe_parameters(find_command(name))
    assert {flag: now.get(flag) for flag in released} == released
    assert not [flag for flag, facts in now.items() if facts["required"] and flag not in released]


def test_every_config_key_accepts_its_released_default_and_the_plan_stays_the_same():
    """A run's files show `auto` resolved, so this test covers the defaults that the next one cannot see."""
    defaults = {key: value for key, value in CONFIG["defaults"].items() if key != "model.init"}
    plan = ("plan", *JOB, "--world", "2", "--target", "a100")
    assert json_of(*plan, *as_arguments(defaults)) == json_of(*plan)


@pytest.mark.slow
def test_a_run_records_the_released_defaults(outputs):
    config = read_json(outputs.written / "runs/xsp/run.json")["config"]
    released = CONFIG["defaults"] | CONFIG["resolved"]
    assert config["train.dtype"] in ("float32", "bfloat16")  # The choice depends on the CPU.
    del released["train.dtype"]
    released["output.dir"] = str(outputs.written.resolve() / "runs/xsp")
    assert {key: config[key] for key in released} == released


@pytest.mark.parametrize("settings", CONFIG["choices"])
def test_the_config_accepts_every_released_choice(settings):
    assert json_of("check", *JOB, "data.seq_len=32", "--target", "a100", *settings.split())["ok"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("XSP_BACKEND", ["torch-cpu", "torch"]), ("XSP_KERNELS", ["fused", "portable"]), ("XSP_CHECK", ["strict"])],
)
def test_an_environment_variable_is_still_read(monkeypatch, name, values):
    for value in values:
        monkeypatch.setenv(name, value)
        xsp.init().close()
    monkeypatch.setenv(name, "no-such-value")
    with pytest.raises(xsp.InputError, match=name):
        xsp.init()


@pytest.mark.slow
def test_xsp_cache_still_chooses_the_cache_folder(outputs):
    assert any(path.is_file() for path in (outputs.written / "cache").rglob("*"))


def test_both_entry_point_groups_are_still_searched(tmp_path, monkeypatch):
    info = tmp_path / "outside-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[xsp.models]\nglm4 = new_model:glm4\n[xsp.backends]\nacme = new_backend:load"
    )
    sizes = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "rms_norm_eps": 1e-5}
    config = {"model_type": "glm4", "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(HERE / "examples/extend")

    assert json_of("check", *JOB[1:], f"model.path={tmp_path / 'config.json'}", "data.seq_len=32")["ok"]
    monkeypatch.setenv("XSP_BACKEND", "acme")
    assert xsp.init().backend.name == "acme"
