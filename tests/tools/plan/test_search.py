"""The search reports layouts that fit, and its extrapolations agree with dry runs of the complete model."""

import re

import pytest

from xsp.layout.dims import ParallelDims
from xsp.tools.check.request import Findings, validate
from xsp.tools.plan import max_length, search, text
from xsp.tools.plan.extrapolation import Extrapolation, kinds_of
from xsp.tools.plan.search import Ranking

WIDE = "hidden_size: 32768, intermediate_size: 32768, num_hidden_layers: 3"
DEVICES = "--world", "2", "--target", "a100"


def test_pasted_settings_fit_where_the_given_layout_does_not(job, plan):
    arguments = job(
        "llama", (), f"model.overrides={{{WIDE}}}", "data.seq_len=65536", "train.dtype=bfloat16", "lora.rank=8"
    )
    report = plan(*arguments, *DEVICES, "--search")
    assert "The layout as given does not fit" in report["warnings"][-1]
    layouts, longest = report["search"]["layouts"], report["search"]["longest"]
    assert layouts == sorted(layouts, key=lambda layout: layout["estimated_seconds"])
    assert longest["tokens"] > 65536
    for found in (layouts[0], longest):
        memory = plan(*arguments, *found["settings"].split(), *DEVICES)["memory"]
        assert memory["peak"] == pytest.approx(found["estimated_memory"], rel=0.05)
        assert found["estimated_memory"] <= 0.9 * memory["card"]
    assert longest["estimated_memory"] > 0.8 * memory["card"]
    assert report["memory"]["peak"] > memory["card"] > report["best"]["memory"]["peak"]
    assert (report["mesh"]["dp"], report["best"]["mesh"]) == (2, layouts[0]["mesh"])


def test_the_text_and_the_picture_lead_with_the_best_layout(job, plan, tmp_path, monkeypatch):
    """With one pack per step, the default of dp 2 leaves a rank idle, so it cannot be the best."""
    monkeypatch.setattr(max_length, "_MAX_TOKENS", 4096)
    arguments = job("llama", (4096, 4096), "data.seq_len=4096", "train={dtype: bfloat16, global_batch: 1}")
    arguments += "model.overrides={hidden_size: 8192, intermediate_size: 32768}", *DEVICES
    output = plan(*arguments, "--search", "--plot", str(tmp_path / "plan.svg"), text=True)
    layout, pasted = re.match(
        r"The best layout: (.*?)\. To use it, add these arguments: (.*?) Ranking", output
    ).groups()
    assert "dp 2" not in layout
    assert "As given 2 ranks (dp 2)" in output
    assert output.endswith("describes the best layout. " + plan(*arguments, *pasted.split(), text=True))
    assert f"Best layout: {layout}" in (tmp_path / "plan.svg").read_text("utf-8")


def test_the_search_offloads_if_nothing_else_fits(job, plan):
    report = plan(*job("llama", (), f"model.overrides={{{WIDE}}}", "data.seq_len=8"), *DEVICES, "--search")
    assert all("optim.offload=true" in layout["settings"] for layout in report["search"]["layouts"])
    assert report["best"]["host_memory"] > 6 * report["parameters"]


def test_a_pipeline_is_ranked_with_its_best_schedule(job, plan, monkeypatch):
    monkeypatch.setattr(search, "valid_dims", lambda _: [ParallelDims(pp=2)])
    sizes = "model.overrides={hidden_size: 4096, intermediate_size: 8192, num_hidden_layers: 16}", "data.seq_len=4096"
    arguments = *job("llama", (), *sizes, "parallel.pp=2", "train={global_batch: 4, dtype: bfloat16}"), *DEVICES
    report = plan(*arguments, "--search")
    assert "parallel.pp_schedule=" in report["search"]["layouts"][0]["settings"]
    assert report["best"]["estimated_seconds"] < 0.9 * report["estimated_seconds"]


def test_a_model_that_fits_in_no_way_fails(job, plan):
    deep = f"model.overrides={{{WIDE}}}", "model.overrides.num_hidden_layers=30"
    arguments = *job("llama", (), *deep, "data.seq_len=8"), *DEVICES, "--search"
    report = plan(*arguments, status=1)
    assert (report["search"]["layouts"], report["search"]["longest"], report["best"]) == ([], None, None)
    (problem,) = report["problems"]
    assert problem.startswith("No layout was found that fits on 2 x A100.")
    assert plan(*arguments, status=1, text=True).startswith(problem)
    needed = re.search(r"optimizer state alone need .* Use at least (\d+) ranks, or train with LoRA", problem)[1]
    assert int(needed) >= report["parameters"] * 16 / (0.9 * report["device_memory"])


@pytest.mark.parametrize(
    ("tokens", "remedy"),
    [(1024, "Reduce data.seq_len from 4,096 to about 1,024, "), (8192, "Reduce the batch to one pack per step, ")],
)
def test_if_a_smaller_job_fits_that_is_the_remedy(job, monkeypatch, tokens, remedy):
    monkeypatch.setenv("XSP_BACKEND", "torch-cuda")
    request = validate(job("llama", (), "data.seq_len=4096"), 2, "a100", Findings())
    ranking = Ranking([], meshes=4, untried=0, longest=max_length.MaxLength(tokens, "parallel.sp=2", 1, at_least=False))
    assert text.nothing_fits(request, ranking)[1].startswith(remedy)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ("parallel={dp: 2, pp: 2}", "train.global_batch=8", "model.overrides.tie_word_embeddings=true")),
        ("llama", ("parallel={pp: 2, pp_chunks: 2}", "train.global_batch=5")),
        ("llama", ("parallel={pp: 2, pp_schedule: zero-bubble}", "train={global_batch: 4, recompute: full}")),
        ("llama", ("optim.offload=true", "train={recompute: full, offload: true}")),
        ("deepseek_v3", ("parallel={sp: 2, tp: 2, ep: 2, zero: 3}", "train.recompute=full")),
    ],
)
def test_a_truncated_model_extrapolates_to_the_complete_one(job, monkeypatch, family, settings):
    """The estimate is for a stage's first rank. It omits RoPE tables and transfers, which interleaving has more of."""
    monkeypatch.setenv("XSP_BACKEND", "torch-cuda")
    sizes = "model.overrides.num_hidden_layers=6", "data.seq_len=256", "train.dtype=bfloat16"
    request = validate(job(family, (), *sizes, *settings), None, "a100", Findings())
    extrapolation, pack = Extrapolation(request, kinds_of(request.model)), request.largest_micro_batch()
    estimates = extrapolation.memory(extrapolation.with_deferred(extrapolation.measure(pack), pack))
    for rank, packs in request.packs(range(request.dims.pp) if request.dims.world == request.dims.pp else [0]).items():
        peak = request.dry_run(rank).run(request.model, request.config, request.dtype, packs).peak
        assert estimates[peak.stage] == pytest.approx(peak.total, rel=0.1 if "pp_chunks" in settings[0] else 0.05)
