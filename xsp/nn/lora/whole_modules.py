"""The modules that a LoRA run trains in full: `lora.also_train`, which is PEFT's `modules_to_save`."""

from collections.abc import Collection, Iterable

from xsp.errors import InputError
from xsp.nn.model import Model


def parents(name: str) -> list[str]:
    """Return the names of the modules that contain a tensor or a module, outermost first."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def suffixes(name: str) -> list[str]:
    """Return the names by which PEFT matches a module: its full name, and each ending that follows a dot."""
    return [name.split(".", dots)[-1] for dots in range(name.count(".") + 1)]


def is_inside(name: str, modules: Collection[str]) -> bool:
    """Return whether the tensor `name` belongs to one of the `modules`."""
    return any(parent in modules for parent in parents(name))


def modules_named(names: Iterable[str], model: Model) -> dict[str, list[str]]:
    """Return the full names of the modules that each of `names` matches."""
    found: dict[str, list[str]] = {name: [] for name in names}
    tensors = (*model.shapes, *model.tied) if found else ()
    for module in dict.fromkeys(parent for tensor in tensors for parent in parents(tensor)):
        for name in found.keys() & {suffix for each in model.spellings(module) for suffix in suffixes(each)}:
            found[name].append(module)
    return found


def whole_modules(names: Iterable[str], model: Model) -> tuple[str, ...]:
    """Return the outermost modules that `names` match. Of two modules with a tied weight, one implies the other."""
    matches = modules_named(names, model)
    if unmatched := [name for name, modules in matches.items() if not modules]:
        trained = (parameter.name for parameter in model.parameters.values() if not parameter.experts)
        kinds = ", ".join(dict.fromkeys(name.split(".")[-2] for name in (*trained, *model.tied)))
        raise InputError(
            f"lora.also_train: no module of this model matches {', '.join(map(repr, unmatched))}. "
            f"Use a module's full name, or its last parts, such as: {kinds}."
        )
    chosen = {module for modules in matches.values() for module in modules}
    for pair in model.tied.items():
        if any(is_inside(name, chosen) for name in pair):
            chosen.update(parents(name)[-1] for name in pair)
    experts = (parameter for parameter in model.parameters.values() if parameter.experts and chosen)
    for stored in (stored for parameter in experts for stored in parameter.unsharded.checkpoint_slices):
        if is_inside(stored.name, chosen):
            raise InputError(
                f"lora.also_train includes {stored.name}, but PEFT cannot load whole routed experts under these names. "
                "Adapt them with lora.targets, or train without LoRA and use model.freeze."
            )
    return tuple(sorted(module for module in chosen if not is_inside(module, chosen)))
