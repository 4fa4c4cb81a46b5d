"""DeepSeek-V2: DeepSeek-V3's layers, with softmax routing that has no expert bias."""

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp.nn.router import GreedyGroupRouter, Router
from xsp_models.deepseek_v3 import DEBUG_LATENT, latent_decoder
from xsp_models.moe import deepseek_mlps, read_grouped_routing


@debug_config(**DEBUG_LATENT | {"q_lora_rank": None})
def deepseek_v2(settings: HFConfig) -> Model:
    settings.set_defaults(moe_intermediate_size=1407, n_routed_experts=64, n_shared_experts=2, routed_scaling_factor=1)
    settings.only("scoring_func", "softmax")
    settings.only("topk_method", "greedy", "group_limited_greedy")
    settings.only("rope_interleave", True)
    if settings.flag("norm_topk_prob", False):
        raise settings.refuse("norm_topk_prob", "transformers ignores it in this family, unlike DeepSeek's own code")
    routing = read_grouped_routing(settings, sigmoid=False, grouped=settings.get("topk_method", "greedy") != "greedy")
    router = GreedyGroupRouter if routing.topk_groups < routing.groups else Router
    return latent_decoder(settings, deepseek_mlps(settings, routing, router=router))
