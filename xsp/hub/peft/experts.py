"""The two forms in which a PEFT adapter stores the LoRA factors of routed experts.

With transformers 4, each expert's projection is a module with its own factors. transformers 5 stacks a layer's experts,
and PEFT adapts a stack as one of its `target_parameters`, with one pair of tensors for all experts.
"""

from collections.abc import Iterator

from xsp.hub.weights.stacks import Place, outputs_of
from xsp.nn.experts import ExpertLora, Experts, experts_of
from xsp.nn.model import Model
from xsp.nn.parameter import EXPERT_WILDCARD

INNER = ".base_layer"
"""If both stacks of a layer are adapted, PEFT nests two wrappers, and the inner one is that of gate_up_proj."""


def factor_places(experts: Experts, lora: ExpertLora, rank: int, keys: tuple[str, str]) -> Iterator[tuple[str, Place]]:
    """Yield the name and place of each expert's factors in the stacked lora_A and lora_B that `keys` name.

    lora_A concatenates the experts' rows, and lora_B interleaves their columns.
    """
    (count, outputs, inputs), parts = lora.matrices[0].shape, len(lora.matrices)
    for expert, module in enumerate(lora.modules):
        rows, columns = slice(expert * rank, (expert + 1) * rank), slice(expert, None, count)
        yield f"{module}.lora_A.weight", Place(keys[0], (count * rank, inputs), (rows,))
        for position, matrix in enumerate(lora.matrices):
            name = matrix.name.replace(EXPERT_WILDCARD, str(expert)).removesuffix(".weight")
            index = outputs_of(experts, position, parts, outputs), columns
            yield f"{name}.lora_B.weight", Place(keys[1], (parts * outputs, count * rank), index)


def adapted_stacks(model: Model, has_patterns: bool) -> list[tuple[Experts, str, ExpertLora]]:
    """Return the adapters that an export stores as stacks, each with its layer and its stack's name.

    The form of transformers 4 is preferred, because inference servers read it too. PEFT can convert it only for the
    families whose checkpoints have separate experts, and only if each projection has its own factors of one rank.
    """
    layers = experts_of(model)
    if not (has_patterns or any(experts.stacking or experts.gate_up.factors for experts in layers)):
        return []
    return [(experts, *named) for experts in layers for named in experts.stack_adapters.items() if named[1].factors]


def factor_export_places(model: Model, has_patterns: bool) -> dict[str, Place]:
    """Return the place of each factor that an export stacks."""
    places: dict[str, Place] = {}
    for experts, _, lora in adapted_stacks(model, has_patterns):
        module = experts.name + INNER * bool(lora is experts.gate_up and experts.down.factors)
        keys = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        places |= factor_places(experts, lora, lora.factors[0].shape[1], keys)
    return places


def zero_factors(model: Model) -> list[str]:
    """Return the expert modules that need all-zero factors in an export so that PEFT can load it.

    PEFT fails on an expert's gate_proj without its up_proj. It also loads those two only if down_proj is present:
    otherwise it looks for them under another name, and silently skips them.
    """
    layers = (experts for experts in experts_of(model) if experts.gate.factors or experts.up.factors)
    missing = (lora for experts in layers for lora in (experts.gate, experts.up, experts.down) if not lora.factors)
    return [module for lora in missing for module in lora.modules]
