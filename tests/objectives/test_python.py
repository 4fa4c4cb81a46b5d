"""`xsp.fit` with callbacks, and `xsp.Trainer`."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import xsp
from tests.commands.jobs import succeed, torchrun, write_job
from tests.objectives import cases, trl_reference
from tests.support import families, reference
from tests.support.equal import assert_close
from tests.support.folders import tensors_in
from xsp.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Recorder(xsp.Callback):
    def __init__(self, answer=lambda step: False):
        self.calls, self._answer = [], answer

    def on_step(self, metrics):
        self.calls.append(("step", metrics["step"]))
        return self._answer(metrics["step"])

    def on_evaluate(self, metrics):
        self.calls.append(("eval", metrics["eval_loss"] > 0))

    def on_save(self, step, folder):
        self.calls.append(("save", step, (folder / "manifest.json").exists()))


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")
    return write_job(tmp_path)


def test_a_callback_stops_a_run_of_two_ranks_which_then_resumes(job, tmp_path):
    (held := tmp_path / "held.jsonl").write_text('{"input_ids": [3, 2, 1]}')
    config, first, second = (
        {"parallel": {"sp": 2}, "data.eval_path": held},
        Recorder(lambda step: step == 2),
        Recorder(),
    )
    stopped = xsp.fit(config, *job, callbacks=[first])
    assert first.calls == [("step", 1), ("step", 2), ("save", 2, True)]
    assert (stopped.final, stopped.checkpoint.name, len(stopped.history)) == (None, "step-2", 2)
    finished = xsp.fit(config, *job, callbacks=[second])
    assert second.calls == [("step", 3), ("eval", True)]
    assert ((finished.final / "model.safetensors").exists(), finished.history[:2]) == (True, stopped.history)


def test_a_callbacks_exception_is_raised_after_a_checkpoint_and_bad_input_is_an_input_error(job, tmp_path):
    with pytest.raises(ZeroDivisionError):
        xsp.fit({}, *job, callbacks=[Recorder(lambda step: 1 / 0)])
    assert (tmp_path / "run/checkpoints/step-1").is_dir()
    with pytest.raises(InputError, match=r"optim\.lr"):
        xsp.fit({}, *job, "optim.lr=fast")
    with pytest.raises(InputError, match=r"instances of xsp\.Callback"):
        xsp.fit({}, *job, callbacks=[Recorder])


def test_under_torchrun_rank_0_runs_the_callbacks(job, tmp_path):
    (script := tmp_path / "fit.py").write_text(
        "import sys, xsp\n"
        "class Stop(xsp.Callback):\n"
        "    def on_step(self, metrics): return not print('called')\n"
        "print('result', xsp.fit({}, *sys.argv[1:], callbacks=[Stop()]).checkpoint.name)\n"
    )
    out = succeed([*torchrun(2, [script]), *job]).stdout
    assert (out.count("called"), out.count("step-1")) == (1, 3)


@pytest.mark.parametrize("layout", ["parallel.sp=2", "parallel.tp=2", "parallel.pp=2", "parallel.zero=3"])
def test_log_probs_weights_and_checkpoints_of_a_driven_trainer(ranks, tmp_path, layout):
    config = trl_reference.config_of("grpo") | {"optim.lr": 0.01}
    (before, after, weights, resumed), (*others, nothing, _) = ranks(cases.drive, config, layout, tmp_path, dp=2)
    assert (nothing, np.concatenate(others[1]).tolist()) == ({}, np.concatenate(after).tolist())
    assert_close(weights, {name: x.numpy() for name, x in tensors_in(tmp_path / "export").items()}, 0)
    assert resumed[0] == pytest.approx(resumed[1], rel=1e-5)
    for folder, found in ((trl_reference.student(), before), (tmp_path / "export", after)):
        model = reference.load(folder)
        for rollout, values in zip(cases.ROLLOUTS, found, strict=True):
            ids = torch.tensor(rollout["prompt_ids"] + rollout["completion_ids"])
            every = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).detach().numpy()
            completion = every[len(rollout["prompt_ids"]) - 1 :, 0]
            wanted = np.array(rollout.get("completion_mask", [1] * len(completion)), bool)
            np.testing.assert_allclose(values, completion[wanted], rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "trained"),
    [("gpt_oss", "lora.rank=2"), ("gpt_oss", "model.freeze=experts.*.up_proj"), ("phi3", "lora.rank=2")],
)
def test_the_streamed_weights_are_a_whole_checkpoint_with_lora_merged(mesh, tmp_path, family, trained):
    base = families.checkpoint(family)
    trainer = xsp.Trainer({"model.path": base, "optim.lr": 0.01, "train.dtype": "float32"}, trained)
    records = [{"input_ids": torch.arange(1, 20)}]
    first = trainer.step(records)["loss"]
    save_file(dict(trainer.weights()), tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    loss = reference.backward(reference.load(tmp_path), [{"input_ids": list(range(1, 20))}])
    assert first > loss == pytest.approx(trainer.step(records)["loss"], rel=1e-5)


def test_a_bad_batch_is_rejected_and_changes_nothing(mesh):
    trainer = xsp.Trainer(trl_reference.config_of("dpo"), "data.seq_len=20")
    for records, options, words in [
        ([], {}, "one or more records"),
        (cases.PAIRS[:1], {}, "needs ref_log_probs with an entry for each of 2"),
        (None, {}, "one or more records"),
        (cases.PAIRS[:1], {"lr": float("nan")}, "lr is nan"),
        (cases.PAIRS[:1], {"ref_log_probs": [[0.0] * 99, "x"]}, r"ref_log_probs\[0\] needs a number for each"),
        (cases.PAIRS, {"ref_log_probs": cases.REFERENCE}, "an example of 86 tokens"),
    ]:
        with pytest.raises(InputError, match=words):
            trainer.step(records, **options)
    metrics = trainer.step(cases.PAIRS[:1], ref_log_probs=trainer.log_probs(cases.PAIRS[:1]))
    assert (metrics["step"], metrics["loss"]) == (1, pytest.approx(np.log(2), rel=1e-5))


def test_a_trainer_deletes_and_replaces_no_checkpoint_and_warns_about_each_new_field(mesh, tmp_path, caplog):
    trainer = xsp.Trainer({"model.path": trl_reference.student(), "output.keep": 1})
    for field in ("first", "first", "second"):
        trainer.step([{"prompt_ids": [1, 2], "completion_ids": [3], field: 1}])
        trainer.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-1", "step-2", "step-3"]
    assert [caplog.text.count(f"'{field}'") for field in ("first", "second")] == [1, 1]
    with pytest.raises(InputError, match="step-3"):
        trainer.save(tmp_path)


def test_a_rollouts_padding_is_removed_or_rejected(mesh):
    trainer, plain = xsp.Trainer(trl_reference.config_of("grpo")), {"prompt_ids": [5, 6], "completion_ids": [7, 8]}
    padded = plain | {"prompt_ids": [0, 5, 6], "prompt_mask": [0, 1, 1]}
    np.testing.assert_allclose(*trainer.log_probs([padded, plain]), rtol=1e-5)
    with pytest.raises(InputError, match="use 'prompt_mask'"):
        trainer.log_probs([plain | {"attention_mask": [0, 1, 1, 1]}])
