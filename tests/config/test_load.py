import json

import pytest
import yaml
from pydantic import ValidationError

from tests.config.loading import PATHS, rejection
from xsp.config.load import load
from xsp.config.schema import Config, DataConfig

JOB = "model:\n  path: 模型\ndata:\n  path: 007\n\n  shuffle: False\noptim: {lr: 3e-4, betas: [0.8, 0.9]}\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="job.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


def test_arguments_win_over_the_file_and_later_ones_over_earlier(saved):
    config = load([saved(JOB), "optim.lr=1e-5", "parallel.sp=2", "parallel.sp=3"])
    assert (config.optim.lr, config.optim.betas, config.parallel.sp) == (1e-5, (0.8, 0.9), 3)
    assert (config.model.path, config.data.path, config.data.shuffle) == ("模型", "007", False)


@pytest.mark.parametrize("text", ["007", "a: b #c", "1e-5", "null", "true", "[x", " a=b ", "'q'", "x" * 5000])
def test_a_path_stays_the_text_typed(text):
    assert load([f"output.dir={text}", *PATHS]).output.dir == text


@pytest.mark.parametrize(("text", "value"), [("010", 10), ("32_768", 32768), ("+8", 8)])
def test_integers_are_decimal(text, value):
    assert load([*PATHS, f"data.seq_len={text}"]).data.seq_len == value


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("[v_proj, self_attn.q_proj]", ("self_attn.q_proj", "v_proj")),
        ("v_proj,q_proj", ("q_proj", "v_proj")),
        ("q_proj", ("q_proj",)),
        (r".*\.[qv]_proj", r".*\.[qv]_proj"),
    ],
)
def test_lora_targets_are_names_or_a_regular_expression(text, targets):
    assert load([*PATHS, f"lora.targets={text}"]).lora.targets == targets


def test_an_adapters_path_is_text_except_for_null():
    assert [load([*PATHS, f"lora.path={text}"]).lora.path for text in ("007", "null")] == ["007", None]


def test_overrides_of_the_model_merge_at_any_depth(saved):
    path = saved("model:\n  overrides:\n    rope_scaling: {type: yarn, factor: 2.0}\n    sliding_window: 8\n")
    changes = ["rope_scaling.factor=4", "sliding_window=null", "rms_norm_eps=1e-6", "name='7'"]
    assert load([path, *PATHS, *(f"model.overrides.{change}" for change in changes)]).model.overrides == {
        "rope_scaling": {"type": "yarn", "factor": 4},
        "sliding_window": None,
        "rms_norm_eps": 1e-6,
        "name": "7",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(saved, encoding, newline):
    assert load([saved(JOB.replace("\n", newline).encode(encoding), "other.yaml")]) == load([saved(JOB)])


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps, lambda tree: json.dumps(tree, indent="\t")])
def test_a_dumped_config_reads_back(saved, dump):
    config = load([*PATHS, "output.dir=1e5", "model.path=a😀", "model.overrides.eps=1e-6", "train.steps=3"])
    assert load([saved(dump(config.model_dump(mode="json")))]) == config
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_a_file_may_have_dotted_keys_empty_sections_and_merges(saved):
    text = "---\ntrain.steps: 4\noutput:\nmodel: &m {path: m}\ndata:\n  <<: [*m, {seq_len: 2}]\n  seq_len: 8\n---\n"
    config = load([saved(text, "lr=1.yaml")])
    assert (config.train.steps, config.data.path, config.data.seq_len) == (4, "m", 8)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("parallel.sp=true", "parallel.sp is true, but must be a positive integer"),
        ("parallel.sp=2.0", "parallel.sp is 2.0, but must be a positive integer"),
        ("parallel.dp=0", "parallel.dp is 0, but must be auto, or a positive integer"),
        ("parallel.tp=0", "parallel.tp is 0, but must be a positive integer"),
        ("lora.rank=-1", "lora.rank is -1, but must be a positive integer, or 0 for no LoRA"),
        ("lora.dropout=1", "lora.dropout is 1, but must be a number that is at least 0 and below 1"),
        ("lora.targets=[]", "lora.targets is [], but must be all-linear, module names"),
        ("lora.targets=[q_proj, 1]", 'lora.targets is ["q_proj", 1], but must be all-linear, module names'),
        ("lora.targets=(q|v_proj", "or a valid regular expression (missing )"),
        ("lora.path=", "lora.path is empty"),
        ("parallel.pp=true", "parallel.pp is true, but must be a positive integer"),
        ("parallel.zero=4", "parallel.zero is 4, but must be 0, 1, 2 or 3"),
        ("parallel.attention=star", "the text 'star', but must be auto, ulysses or ring"),
        ("train.dtype=bfloat", "Did you mean 'bfloat16'?"),
        ("train.steps=10k", "the text '10k', but must be"),
        ("data.seq_len=0k", "the text '0k', but must be a positive integer"),
        ("train.seed=-1", "train.seed is -1"),
        ("train.timeout=0", "train.timeout is 0"),
        ("train.epochs=", "train.epochs is empty"),
        ("data.shuffle=1", "data.shuffle is 1, but must be true or false"),
        ("data.path=", "data.path is empty"),
        ("optim.lr=.nan", "optim.lr is the text '.nan', but must be a non-negative number"),
        ("optim.lr=1e999", "optim.lr is Infinity"),
        ("optim.lr=true", "optim.lr is true"),
        ("optim.min_lr=1", "optim.min_lr is 1, but must be at most optim.lr, which is 1e-05"),
        ("optim.warmup=2.5", "optim.warmup is 2.5, but must be a fraction"),
        ("optim.betas=[0.9]", "optim.betas is [0.9], but must be two numbers"),
        ("optim.betas=[1,1]", "optim.betas is [1, 1], but must be two numbers"),
        ("optim.betas=[0.9", "optim.betas is '[0.9', which is not valid YAML"),
        ("train=3", "train is 3, but must be a section with the keys epochs, steps"),
        ("model.overrides=3", "model.overrides is 3, but must be a mapping"),
        ("model.overrides={a: 1, a: 2}", "'a' is given twice"),
        ("second.yaml", "'second.yaml' is not key=value"),
    ],
)
def test_a_bad_value_is_rejected_in_one_line(argument, message):
    said = rejection(*PATHS, argument)
    assert message in said
    assert "\n" not in said


@pytest.mark.parametrize(
    ("typed", "known"),
    [
        ("parallel.spp", "parallel.sp"),
        ("train.lr", "optim.lr"),
        ("seq_len", "data.seq_len"),
        ("Data.Path", "data.path"),
        ("trian.stpes", "train.steps"),
        ("data.seq-len", "data.seq_len"),
        ("data.shufle", "data.shuffle"),
        ("lora.ramk", "lora.rank"),
        ("parallel.ps", "parallel.sp"),
        ("train_steps", "train.steps"),
        ("train.save_every", "output.save_every"),
        ("training.epochs", "train.epochs"),
        ("train.steps.max", "train.steps"),
        ("model.override.vocab_size", "model.overrides.vocab_size"),
    ],
)
def test_an_unknown_key_names_the_nearest(typed, known):
    assert rejection(*PATHS, f"{typed}=2") == f"Unknown key {typed!r}, set to 2. The nearest known key is {known!r}."


@pytest.mark.parametrize(
    "typed",
    [
        *("parallel.mp", "optim.max_lr", "optim.fused", "model.dropout", "data.dir", "train.type", "train."),
        *(
            "beta",
            "schedule",
            "path",
            "wandb.dir",
            "eval.steps",
            "train.accelerator.offload",
            "model.vision.model_path",
        ),
    ],
)
def test_a_key_that_only_looks_like_another_gets_no_guess(typed):
    said = rejection(*PATHS, f"{typed}=2")
    assert said.startswith(f"Unknown key {typed!r}")
    assert "has the keys" in said or "A key starts with its section" in said


def test_a_key_of_config_json_is_pointed_to_the_overrides():
    assert "set model.overrides.rope_theta." in rejection(*PATHS, "model.rope_theta=1e6")


def test_all_problems_come_in_one_message_with_their_lines(saved):
    path = saved("optimizer:\n  lr: 0.1\noptim:\n  eps: 0\n  min_lr: 1\ndata:\n  path: a\n  path: b\n")
    assert rejection(path, "parallel.sp=0").splitlines() == [
        "The config has 6 problems:",
        f"- {path}, line 8: 'data.path' is given twice, first on line 7.",
        f"- {path}, line 2: Unknown key 'optimizer.lr', set to 0.1. The nearest known key is 'optim.lr'.",
        "- model.path is not set. It must be a folder, a config.json or a hub id.",
        "- parallel.sp is 0, but must be a positive integer below 2^31.",
        f"- {path}, line 5: optim.min_lr is 1, but must be at most optim.lr, which is 1e-05.",
        f"- {path}, line 4: optim.eps is 0, but must be a number above 0.",
    ]


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {steps: 1}\ntrain: {seed: 1}\n", "line 2: 'train' is given twice, first on line 1"),
        ("train: {steps: 1}\ntrain.steps: 2\n", "line 2: 'train.steps' is given twice"),
        ('{"train": {\n"steps": 1,\n"steps": 2}}', "line 3: 'train.steps' is given twice, first on line 2"),
        ("model:\n  overrides:\n    rope:\n      a: 1\n      a: 2\n", "line 5: 'a' is given twice"),
        ("train:\n\tsteps: 1\n", "line 2: this is not valid YAML or JSON: found a tab"),
        ("model:\n  path:\xa0m\n  init: random\n", "line 2: this is not valid YAML or JSON: found a no-break space"),
        ("```yaml\ntrain: {}\n```\n", "in '```yaml'"),
        ('model:\n  path: "\\UFFFFFFFF"\n', "line 2: this is not valid YAML or JSON: a \\U escape"),
        ("train: {}\n---\noptim: {}\n", "a second document"),
        ("train: !!python/tuple [1]\n", "the tag !!python/tuple is not supported"),
        ("train: &loop {steps: *loop}\n", "nests deeper"),
        pytest.param("[" * 2000, "nests deeper", id="deep"),
        pytest.param(ALIAS_BOMB, "more than 100,000 values", id="aliases"),
        pytest.param("# long\n" * 200_000, "too long for a config file", id="long"),
        ("[a]: 1\n", "a key must be a name"),
        ("- train\n", "a config must be a mapping"),
        ("train:\n  seed: \x07\n", "line 2: this is not valid YAML or JSON: it contains a control character"),
        ("train:\n  seed: 1 # 种子\n".encode("gbk"), "line 2: this is not UTF-8 text"),
    ],
)
def test_a_broken_file_is_rejected_by_name(saved, content, message):
    path = saved(content)
    said = rejection(path, *PATHS)
    assert said.startswith(path)
    assert message in said


def test_a_missing_file_and_a_folder_are_rejected(tmp_path):
    assert "does not exist" in rejection(str(tmp_path / "none.yaml"))
    assert "is a folder" in rejection(str(tmp_path))


def test_sections_are_frozen_and_accept_path_objects(tmp_path):
    data = DataConfig(path=tmp_path)
    assert data.path == str(tmp_path)
    with pytest.raises(ValidationError):
        data.seq_len = 8
