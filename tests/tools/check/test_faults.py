"""`xsp check` finds faults that are injected into xsp's own layers, and names their layer and rank."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.commands.jobs import write_records
from xsp.api.transport import Pending
from xsp.comm.collectives import gather_over_tp
from xsp.comm.group import Group
from xsp.comm.mesh import Mesh
from xsp.commands.main import app
from xsp.families import debug_hf_config
from xsp.layout.dims import GroupSpec
from xsp.nn import blocks, linear
from xsp.nn.delta_net import GatedDeltaNet
from xsp.nn.moe import MixtureOfExperts


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`check(family, *arguments)` returns the exit status and the JSON."""
    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")

    def run(family, *arguments):
        (tmp_path / "config.json").write_text(json.dumps(debug_hf_config(family)))
        result = CliRunner().invoke(app, ["check", f"model.path={tmp_path}", "data.seq_len=256", *arguments, "--json"])
        return result.exit_code, json.loads(result.stdout)

    return run


def only_problem(outcome):
    status, report = outcome
    assert (status, report["ok"], len(report["problems"])) == (1, False, 1)
    return report["problems"][0]


@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [
        ("qwen3_5", "{tp: 2, sp: 3, zero: 3}", list(range(6))),
        ("deepseek_v3", "{dp: 4, sp: 2, tp: 2, pp: 2, ep: 4}", [0, 1, 2, 6, 12, 16, 17, 18, 22, 28]),
    ],
)
def test_a_valid_job_passes(check, family, layout, ranks):
    status, report = check(family, f"parallel={layout}", "train.global_batch=12", "data.seq_len=253")
    assert (status, report["problems"], report["ranks"]) == (0, [], ranks)
    assert "assumes full packs" in report["warnings"][0]


def test_a_second_gather_is_named_as_the_likely_cause(check, monkeypatch):
    original = GatedDeltaNet.__call__
    monkeypatch.setattr(
        GatedDeltaNet, "__call__", lambda o, w, x, shard, m: original(o, w, gather_over_tp(x, shard), shard, m)
    )
    assert only_problem(check("qwen3_5_text", "parallel.tp=4", "lora.rank=8")) == (
        "Rank 0 fails at model.layers.0 (forward): model.layers.0.linear_attn.in_proj_qkv: axis 'tokens' is 256, "
        "expected 64.\nThat is 4 times too long and tp is 4: the sequence may have been gathered twice."
    )


def test_heads_rounded_down_to_zero_are_blamed_on_the_degree(check, monkeypatch):
    original = Mesh.local_count
    monkeypatch.setattr(
        Mesh, "local_count", lambda mesh, of: of.count // mesh.dims.tp if "KV" in of.noun else original(mesh, of)
    )
    problem = only_problem(check("chatglm", "parallel.tp=4", "--rank", "3"))
    assert problem.startswith("Rank 3 fails at transformer.encoder.layers.0 (forward)")
    assert "'kv' is 0: a count may have been divided by a larger parallel degree." in problem


@pytest.mark.parametrize(
    ("axis", "expected"), [("dp", "No process group over dp was created"), ("sharding", "Known: dp, pp, sp, tp")]
)
def test_a_missing_group_is_named_with_the_layer_that_needs_it(check, monkeypatch, axis, expected):
    monkeypatch.setattr(MixtureOfExperts, "__call__", lambda o, w, x, shard, m: shard.mesh.group(GroupSpec((axis,))))
    problem = only_problem(check("deepseek_v3", "parallel.ep=2"))
    assert problem.startswith("Rank 0 fails at model.layers.1 (forward)")
    assert expected in problem


def test_unsplit_targets_fail_at_the_lm_head(check, monkeypatch):
    original = blocks.TiledLogits

    def unsplit(inputs, matrices, own, shard, *others):
        return original(inputs, matrices, own, replace(shard, sp_ranges=((range(256),),) * 2), *others)

    monkeypatch.setattr(blocks, "TiledLogits", unsplit)
    problem = only_problem(check("llama", "parallel={sp: 2, pp: 2}"))
    assert problem.startswith("Rank 2 fails at lm_head (forward): lm_head: hidden: axis 'tokens' is 128, expected 256.")


@pytest.mark.parametrize("world", [2, 64])
def test_a_collective_that_one_rank_skips_is_named_with_both_ranks_places(check, monkeypatch, world):
    original = linear.sum_over_tp

    def skipping(x, shard):
        return (
            x if shard.mesh.rank == 1 and shard.mesh.recorder.place.startswith("model.layers.0") else original(x, shard)
        )

    monkeypatch.setattr(linear, "sum_over_tp", skipping)
    problem = only_problem(
        check("llama", "parallel={tp: 2, tp_sequence_parallel: false, zero: 0}", "--world", str(world))
    )
    assert problem.startswith("At model.layers.0 (forward), rank 0 calls all_reduce over tp")
    assert "but rank 1 is at model.layers.1 (forward)" in problem


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x, send, receive: (x, send, [0, 255]), "rank 1 sends 256 rows to rank 0, which expects 255"),
        (lambda x, send, receive: (x.float(), send, receive), "float32[0, 128], but rank 1 is at"),
        (None, "The job would hang."),
    ],
)
def test_a_pipeline_send_recv_that_does_not_match_is_found(check, monkeypatch, change, expected):
    original = Group.send_recv

    def faulty(group, x, send, receive):
        if group.name != "pp" or group.index or not any(receive):
            return original(group, x, send, receive)
        if change:
            original(group, *change(x, send, receive))
        return Pending.ready(x.new_zeros(256, 128))

    monkeypatch.setattr(Group, "send_recv", faulty)
    assert expected in only_problem(check("llama", "parallel.pp=2", "train.dtype=bfloat16"))


def test_all_problems_of_a_config_come_at_once_with_values_that_work(check):
    status, report = check(
        "deepseek_v3", "parallel={dp: 2, tp: 3, ep: 8, pp: 5, ring: 2}", "optim.lr=fast", "trian.steps=3"
    )
    assert (status, report["ok"]) == (2, False)
    wanted = [
        "'train.steps'",
        "optim.lr is",
        "so ep can be 1, 2.",
        "ring is 2",
        "parallel.tp can be 1, 2, 4.",
        "4 experts",
        "1 to 2",
    ]
    assert [phrase for phrase in wanted if not any(phrase in problem for problem in report["problems"])] == []


def test_a_job_too_large_for_its_device_is_told_what_would_help(check):
    job = (
        "llama",
        "data.seq_len=8192",
        "model.overrides={intermediate_size: 1048576, num_hidden_layers: 4}",
        "--target",
        "910b",
    )
    assert "Try train.recompute=full" in only_problem(check(*job))
    assert check(*job, "train.recompute=full", "train.mlp_tile=2048")[0] == 0


def test_a_rank_outside_the_job_is_rejected(check):
    status, report = check("llama", "--world", "4", "--rank", "4")
    assert (status, report["problems"]) == (2, ["--rank is 4, but the job has ranks 0 to 3."])


@pytest.mark.parametrize(
    ("backend", "target", "family", "more", "portable"),
    [
        ("torch", "a100", "deepseek_v3", [], set()),
        ("torch", "a100", "qwen3_5", ["train.dtype=float32"], {"attention", "delta_rule"}),
        ("torch", "910b", "deepseek_v3", [], set()),
        ("torch", "910b", "qwen3_5", [], set()),
        ("mindspore", "910b", "qwen3_5", [], {"delta_rule"}),
        ("mindspore", "910b", "llama", ["data.seq_len=524290"], {"attention"}),
    ],
)
def test_a_target_lists_where_portable_kernels_would_run(check, monkeypatch, backend, target, family, more, portable):
    monkeypatch.setenv("XSP_BACKEND", backend)
    status, report = check(
        family, "--target", target, "model.overrides={hidden_size: 2048}", "train.recompute=full", *more
    )
    assert (status, report["problems"]) == (0, [])
    assert {note.partition(":")[0] for note in report["kernels"] if "portable" in note} == portable


def test_a_target_that_the_backend_does_not_run_on_is_rejected(check, monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", "mindspore")
    status, report = check("llama", "--target", "a100")
    assert (status, report["problems"]) == (2, ["XSP_BACKEND is mindspore, but a100 runs only torch-cuda."])


def test_memory_is_checked_on_the_longest_pack_though_the_first_are_short(check, tmp_path):
    write_records(tmp_path / "data.jsonl", [{"input_ids": [1] * length} for length in (16, 16, 8192)])
    data = f"data.path={tmp_path / 'data.jsonl'}", "data={seq_len: 8192, packing: none, shuffle: false}"
    model = "model.overrides={intermediate_size: 1048576, num_hidden_layers: 4}"
    assert "Try train.recompute=full" in only_problem(check("llama", *data, model, "--target", "910b"))


def test_the_peak_lists_gradients_apart_from_activations(check):
    job = "model.overrides.intermediate_size=8000000", "train.global_batch=2"
    problem = only_problem(check("llama", *job, "--target", "a100"))
    assert "gradients 0 B" not in problem


@pytest.mark.parametrize(
    ("arguments", "degrees"),
    [
        (["llama", "parallel.tp=5", "--world", "12"], "model, tp can be 1, 2, 4."),
        (["llama", "parallel={dp: 2, tp: 3}", "--world", "6"], "with dp left to auto, tp can be 1, 2."),
        (["deepseek_v3", "parallel={dp: 6, ep: 4}"], "model, ep can be 1, 2."),
    ],
)
def test_rejected_degrees_come_with_values_that_are_valid_for_both_the_ranks_and_the_model(check, arguments, degrees):
    status, report = check(*arguments)
    assert (status, report["problems"][-1].endswith(degrees)) == (2, True), report


def test_evaluation_data_is_checked_as_in_training(check, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_records(data / "train.jsonl", [{"input_ids": [1, 2, 3]}])
    eval_data = f"data.eval_path={data / 'eval.jsonl'}"
    assert "data.eval_path is not" in check("llama", "train.eval_every=2")[1]["problems"][0]
    status, report = check("llama", eval_data)
    assert (status, "data.eval_path is not checked" in report["warnings"][1]) == (0, True)
    write_records(data / "eval.jsonl", [{"input_ids": [1, 2, 3]}])
    assert "is validation data" in check("llama", eval_data, f"data.path={data}")[1]["problems"][0]
    write_records(data / "eval.jsonl", [{"input_ids": [1, 2, 999]}])
    assert "999" in check("llama", eval_data)[1]["problems"][0]
