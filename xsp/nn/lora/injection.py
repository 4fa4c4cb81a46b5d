"""Injection of LoRA adapters into a model's linear layers. All other weights are frozen, except whole modules."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xsp.errors import InputError
from xsp.nn.experts import GATE_UP, ExpertLora, Experts, experts_of
from xsp.nn.linear import Linear
from xsp.nn.lora.factors import ALL_LINEAR
from xsp.nn.lora.patterns import matching_pattern
from xsp.nn.lora.whole_modules import is_inside, suffixes, whole_modules
from xsp.nn.model import Model
from xsp.nn.router import Router


@dataclass(frozen=True)
class LoraSpec:
    """The hyperparameters of a LoRA adapter, and the layers that it applies to."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: str | tuple[str, ...] = ALL_LINEAR
    """PEFT's `target_modules`: all linear layers except the LM head, suffixes of module names, or a regex.

    In a suffix, `*` matches the index of any expert.
    """
    also_train: tuple[str, ...] = ()
    """PEFT's `modules_to_save`: suffixes of the names of modules that are trained in full, and get no adapter."""
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    """As in PEFT, but only for the experts' stacked gate_up_proj and down_proj."""

    @property
    def has_patterns(self) -> bool:
        return bool(self.rank_pattern or self.alpha_pattern)

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        """Return the rank and the alpha of the module or stacked weight `name`."""
        rank, alpha = (matching_pattern(patterns, name) for patterns in (self.rank_pattern, self.alpha_pattern))
        return self.rank_pattern[rank] if rank else self.rank, self.alpha_pattern[alpha] if alpha else self.alpha


def apply_lora(model: Model, lora: LoraSpec) -> Model:
    """Return a copy of `model` in which only the new LoRA adapters and the modules of `also_train` are trainable."""
    whole = whole_modules(lora.also_train, model)
    model = model.map_parameters(lambda p: p if is_inside(p.name, whole) else replace(p, requires_grad=False))
    moe, everything = experts_of(model), (layer for block in model.blocks for layer in block.layers())
    linears = [layer for layer in everything if isinstance(layer, Linear | ExpertLora | Router)]
    # Routers, and a gate_up_proj that the checkpoint lacks, are adapted only if a list of targets names them.
    joint = {experts.gate_up for experts in moe if not experts.stacking}
    named = not isinstance(lora.targets, str)
    eligible = (layer for layer in linears if named or not (isinstance(layer, Router) or layer in joint))
    layers = {name: linear.name for linear in eligible for name in linear.modules}
    names = _without_stacked_halves(_match_targets(lora.targets, layers, model.head.name), moe)
    if whole and not (names := tuple(name for name in names if not is_inside(f"{name}.weight", whole))):
        raise InputError(
            "lora.also_train includes every module of lora.targets, so no module would get an adapter. To train "
            "without one, set lora.rank=0 and use model.freeze."
        )
    chosen = set(names)
    stacks = {each: model.text_only_name(name) for experts in moe for name, each in experts.stack_adapters.items()}
    for linear in linears:
        if not (left_out := [name for name in linear.modules if name not in chosen]):
            stack = stacks.get(linear) if isinstance(linear, ExpertLora) else None
            linear.adapt(*(lora.rank_and_alpha(stack) if stack else (lora.rank, lora.alpha)), lora.dropout)
        elif len(left_out) < len(linear.modules):
            raise InputError(f"lora.targets must match all of a layer's experts or none, but omits {left_out[0]}.")
    _check_stacks(lora, moe, [name for each, name in stacks.items() if each.factors])
    return replace(model, adapted=names, also_trained=whole)


def _without_stacked_halves(names: Sequence[str], moe: Sequence[Experts]) -> tuple[str, ...]:
    """Replace the gate_proj and up_proj of experts that a checkpoint stacks by their gate_up_proj."""
    chosen = dict.fromkeys(names)
    for experts in (experts for experts in moe if experts.stacking):
        for gate, up, both in zip(experts.gate.modules, experts.up.modules, experts.gate_up.modules, strict=True):
            halves = [half for half in (gate, up) if half in chosen]
            if len(halves) == 1 and both not in chosen:
                raise InputError(
                    f"lora.targets matches {halves[0]}, but this model stores its experts' gate_proj and up_proj as "
                    f"one {GATE_UP}, which PEFT adapts as a whole. Match both, or neither."
                )
            for half in halves:
                del chosen[half]
                chosen[both] = None
    return tuple(chosen)


def _check_stacks(lora: LoraSpec, moe: Sequence[Experts], adapted: Collection[str]) -> None:
    """Reject the combinations that a PEFT adapter cannot store, and patterns that would have no effect."""
    for key, patterns in (("rank_pattern", lora.rank_pattern), ("alpha_pattern", lora.alpha_pattern)):
        if unused := [pattern for pattern in patterns if not any(matching_pattern([pattern], n) for n in adapted)]:
            raise InputError(
                f"lora.{key} has {unused[0]!r}, which matches no adapted weight of routed experts. It applies only to "
                f"experts.{GATE_UP} and experts.down_proj, and lora.targets must name that weight too."
            )
    separate = any(experts.gate.factors or experts.up.factors for experts in moe)
    if separate and (lora.has_patterns or any(experts.gate_up.factors for experts in moe)):
        raise InputError(
            "lora.targets gives the experts' gate and up projections separate adapters, which PEFT cannot combine "
            f"with {GATE_UP}, lora.rank_pattern or lora.alpha_pattern. Name {GATE_UP} in their place."
        )


def _match_targets(targets: str | tuple[str, ...], layers: Mapping[str, str], head: str) -> tuple[str, ...]:
    """Return the names of the modules that match `targets`.

    `layers` maps each module's name to its layer's name. The two differ only for experts.
    """
    if targets == ALL_LINEAR:
        return tuple(name for name in layers if name != head)
    if isinstance(targets, str):
        names = tuple(filter(_compiled(targets).fullmatch, layers))
        unmatched = [] if names else [targets]
    else:
        # Use set look-ups, because there may be tens of thousands of modules and as many targets.
        wanted = set(targets)
        hits = {name: wanted.intersection(suffixes(name) + suffixes(layer)) for name, layer in layers.items()}
        names, used = tuple(name for name in layers if hits[name]), set().union(*hits.values())
        unmatched = [target for target in dict.fromkeys(targets) if target not in used]
    if unmatched or not names:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        listed = ", ".join(map(repr, unmatched)) or "an empty list"
        raise InputError(
            f"lora.targets: no linear layer of this model matches {listed}. "
            f"Use {ALL_LINEAR}, a regular expression for full module names, or a list from: {kinds}."
        )
    return names


def _compiled(targets: str) -> re.Pattern[str]:
    try:
        return re.compile(targets)
    except re.error as error:
        raise InputError(f"lora.targets is {targets!r}, which is not a valid regular expression: {error}.") from None
