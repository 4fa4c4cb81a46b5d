"""LoRA on MoE experts: gradients, and exchanging adapters with PEFT."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.commands.adapters import finish, logits, prepared, save_adapter
from tests.support import expert_adapters, fp8, layouts, reference
from tests.support.experts import deepseek, lopsided, qwen3_moe
from tests.support.folders import loaded, tensors_in
from tests.support.jobs import documents
from tests.support.published import DEEPSEEK_V3
from xsp.commands.export import export
from xsp.errors import InputError
from xsp.families import build_model
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.peft.naming import targets_for
from xsp.nn.lora.injection import LoraSpec, apply_lora

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("error:.*missing adapter")]
STEP = [documents(17, 1, 6), documents(9, seed=1)]


def test_gradients_are_equal_under_ep_and_tp_and_idle_experts_get_zero(ranks, tmp_path):
    skewed = lopsided()
    adapters = {
        model: expert_adapters.save(model, tmp_path / f"on-{model.name}") for model in (deepseek(), qwen3_moe(), skewed)
    }
    options = [(model, layout) for model in (deepseek(), qwen3_moe()) for layout in ("parallel.tp=2", "parallel.ep=2")]
    options.append((skewed, "parallel.ep=2"))
    cases = [layouts.Case(model, [STEP], (layout, f"lora.path={adapters[model]}")) for model, layout in options]
    cases.append(layouts.Case(skewed, [STEP], ("parallel.ep=2",)))

    def expected(case):
        if len(case.settings) == 1:
            return reference.gradients(case.folder, [STEP])
        return expert_adapters.gradients(case.folder, adapters[case.folder], [STEP])

    for outcome in layouts.assert_all_equal(ranks, 2, cases, expected)[-2:]:
        grads = {name: grad for name, grad in outcome.first.grads.items() if ".experts." in name}
        assert [name for name, grad in grads.items() if grad.any() != (".experts.0." in name)] == []


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        (deepseek, ".*_proj.*"),
        (qwen3_moe, ".*_proj"),
        (deepseek, ".*(gate|up)_proj"),
        (deepseek, r".*(shared_experts\..*|0\.mlp\.up_proj|o_proj)"),
        (qwen3_moe, r".*layers\.0.*(gate|q)_proj|.*layers\.1.*down_proj|lm_head"),
    ],
)
def test_peft_loads_the_complete_adapter_and_xsp_merges_it_and_starts_from_it(job, tmp_path, family, modules):
    start = expert_adapters.save(family(), tmp_path / "start", modules)
    wanted = logits(expert_adapters.merged(family(), expert_adapters.factors_of(start))[0])
    job += [f"model.path={family()}", "lora.dropout=0.1"]
    finish([*job, "lora.path=start"])
    export("run", "merged", merged=True)
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained("run/final", experts_implementation="eager"),
        loaded("merged"),
    ):
        torch.testing.assert_close(logits(model), wanted)
    first, second = (prepared([*job, f"lora.path={path}"]).base_model for path in ("start", "run/final"))
    assert (second.model.adapted, second.config.lora.targets) == (first.model.adapted, first.config.lora.targets)


def test_all_linear_adapts_the_experts_and_leaves_the_router(job):
    adapted = prepared([*job, f"model.path={deepseek()}", "lora.rank=2"]).base_model.model.adapted
    stored = load_file(deepseek() / "model.safetensors")
    assert set(adapted) == {name.removesuffix(".weight") for name in stored if "_proj" in name}
    ups = "lora={rank: 2, targets: [experts.*.up_proj]}"
    some = prepared([*job, f"model.path={deepseek()}", ups]).base_model.model.adapted
    assert some == tuple(f"model.layers.1.mlp.experts.{number}.up_proj" for number in range(8))
    one = "lora={rank: 2, targets: [experts.0.up_proj]}"
    with pytest.raises(InputError, match="all of a layer's experts or none"):
        prepared([*job, f"model.path={deepseek()}", one])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        (deepseek, ["down_proj", "kv_b_proj"]),
        (deepseek, "all-linear"),
        (qwen3_moe, ["q_proj"]),
        (qwen3_moe, ["gate_proj", "up_proj"]),
        (qwen3_moe, "all-linear"),
    ],
)
def test_pefts_own_adapter_loads(job, family, targets):
    wanted = logits(save_adapter(reference.load(family()), "start", target_modules=targets))
    finish([*job, f"model.path={family()}", "lora.path=start"])
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(reference.load(family()), "run/final")), wanted)


def test_a_router_adapter_of_transformers_4_loads_and_one_for_only_some_experts_is_rejected(job, tmp_path):
    start = expert_adapters.save(qwen3_moe(), tmp_path / "router", ".*(_proj|gate)")
    finish([*job, f"model.path={qwen3_moe()}", "lora.path=router"])
    wanted = logits(expert_adapters.merged(qwen3_moe(), expert_adapters.factors_of(start))[0])
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(reference.load(qwen3_moe()), "run/final")), wanted)
    expert_adapters.save(qwen3_moe(), tmp_path / "some", r".*experts\.[0-6]\..*")
    words = "Missing: base_model.model.model.layers.0.mlp.experts.7.gate_proj.lora_A.weight"
    with pytest.raises(InputError, match=re.escape(words)):
        prepared([*job, f"model.path={qwen3_moe()}", "lora.path=some"])


def test_a_merge_dequantizes_all_of_an_fp8_base(job, tmp_path):
    base, plain = fp8.copies(deepseek(), tmp_path)
    start = expert_adapters.save(plain, tmp_path / "start", ".*up_proj")
    finish([*job, f"model.path={base}", "lora.path=start"])
    export("run", "merged", merged=True)
    wanted, _ = expert_adapters.merged(plain, expert_adapters.factors_of(start))
    torch.testing.assert_close(loaded("merged").state_dict(), wanted.state_dict())
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())


@pytest.mark.parametrize(("family", "init"), [(deepseek, "random"), (qwen3_moe, "pretrained")])
def test_a_new_adapter_merges_to_the_full_export(job, tmp_path, family, init):
    job += [
        f"model.path={family()}",
        f"model.init={init}",
        f"train.dtype={'bfloat16' if init == 'random' else 'float32'}",
    ]
    finish([*job, "output.dir=full"])
    finish([*job, "lora.rank=2"])
    export("run", "merged", merged=True)
    torch.testing.assert_close(tensors_in(tmp_path / "merged"), tensors_in(tmp_path / "full/final"), rtol=0, atol=0)
    torch.testing.assert_close(logits(loaded("full/final")), logits(loaded("merged")))


def test_all_44_544_expert_modules_of_deepseek_v3_can_be_named_as_targets():
    model = build_model(HFConfig(DEEPSEEK_V3, "config.json"))
    names = tuple(name.removesuffix(".weight") for name in model.shapes if ".experts." in name)
    targets = targets_for(apply_lora(model, LoraSpec(2, 2, targets=names)).adapted, model)
    assert (len(names), len(targets)) == (44_544, 58 * 3)
