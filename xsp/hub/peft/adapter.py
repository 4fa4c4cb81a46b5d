"""Reading of a PEFT LoRA adapter, whose factors and whole modules are read by the model's parameter names."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.hub.modelscope import open_snapshot
from xsp.hub.peft.keys import AdapterKeys, FactorLocation, assign_keys
from xsp.hub.peft.naming import CONFIG_FILE, PREFIX, WEIGHTS_FILE
from xsp.hub.peft.options import MERGE_ADVICE, AdapterOptions, read_options
from xsp.hub.remote import Repository
from xsp.hub.weights.reader import WeightReader
from xsp.io.json import read_json_object
from xsp.nn.experts import DOWN, GATE_UP
from xsp.nn.lora.whole_modules import is_inside, modules_named, whole_modules
from xsp.nn.model import Model

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class PeftAdapter:
    """An opened PEFT adapter. It can be pickled, like a `ModelSource`."""

    name: str
    options: AdapterOptions
    """The adapter's options. Its `modules_to_save` has only the names that match a module of the model."""
    weights: WeightReader
    keys: AdapterKeys

    @cached_property
    def modules(self) -> set[str]:
        """The names of the modules that have LoRA factors."""
        return set(self.keys.modules)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the base model's tensors that the adapter replaces."""
        return {name: self.weights.shapes[key] for name, key in self.keys.whole.items()}

    def read(self, name: str, index: tuple[slice, ...] = ()) -> NDArray[Any]:
        if name in self.keys.whole:
            return self.weights.read(self.keys.whole[name], index)
        key, part, _ = self.keys.factors[name]
        return self.weights.read(key, part)[index].copy() if part else self.weights.read(key, index)

    def update_of(self, module: str) -> tuple[str, str, float] | None:
        """Return the names of the factors A and B that change a module's weight, and their scale."""
        if f"{module}.lora_B.weight" not in self.keys.factors:
            return None
        owner = module if module in self.modules else f"{module.rpartition('.')[0]}.{GATE_UP}"
        rank, alpha = self.options.rank_and_alpha(self.keys.modules[owner])
        return f"{owner}.lora_A.weight", f"{module}.lora_B.weight", alpha / rank

    def patterns(self, model: Model) -> tuple[dict[str, int], dict[str, float]]:
        """Return the `lora.rank_pattern` and `lora.alpha_pattern` that give each module its rank and its scale."""
        usual, stacks = (self.options.rank, self.options.alpha), {}
        for target in dict.fromkeys(self.keys.modules.values()):
            sizes = self.options.rank_and_alpha(target)
            if target.endswith((f".experts.{GATE_UP}", f".experts.{DOWN}")):
                stacks[model.text_only_name(target).removeprefix("model.")] = sizes
            elif sizes != usual:
                raise InputError(
                    f"{self.name} has a rank_pattern or an alpha_pattern for {target}, and xsp supports them only for "
                    f"stacked experts. {MERGE_ADVICE}."
                )
        by_kind = {(f"experts.{name.rpartition('.')[2]}", sizes) for name, sizes in stacks.items()}
        if len(dict(by_kind)) == len(by_kind):  # All layers agree, so short patterns are enough.
            stacks = dict(sorted(by_kind))
        ranks = {name: rank for name, (rank, _) in stacks.items() if rank != usual[0]}
        return ranks, {name: alpha for name, (_, alpha) in stacks.items() if alpha != usual[1]}

    def check(self, adapted: Model) -> None:
        """Reject the adapter if a tensor is missing, or if its shape does not match the rank and the model."""
        wanted = {
            self.keys.whole.get(name, PREFIX + name): shape
            for name, shape in adapted.shapes.items()
            if name in self.keys.whole or is_inside(name, adapted.also_trained)
        }
        for name, shape in adapted.trained_shapes.items():
            if name not in adapted.shapes:
                location = self.keys.factors.get(name) or FactorLocation(PREFIX + name)
                wanted[location.key] = location.stored_shape(shape)
        factors = {location.key for location in self.keys.factors.values()}
        self.weights.check(wanted, lambda key: key not in factors)

    def check_base(self, model: Model, base: WeightReader | None) -> None:
        """Reject the adapter if it contains a copy of a weight that differs from the one that training would use."""
        for name, key in self.keys.copies.items():
            own, copy = model.tied.get(name, name), self.weights.read(key)
            if own in self.shapes:
                if not np.array_equal(copy, self.read(own)):
                    raise InputError(
                        f"{self.name} contains different values for {own} and {name}, which the model ties. "
                        "Set model.overrides.tie_word_embeddings=false."
                    )
            elif not base or not np.array_equal(copy, base.read(own).astype(copy.dtype)):
                raise InputError(
                    f"{self.name} contains its own {name}, which differs from the model's, and xsp would not use it. "
                    "Set model.path to the model that the adapter was trained on."
                )


def open_adapter(path: str, model: Model, *, resized: bool = False) -> PeftAdapter:
    """Open an adapter in a folder or on the Hub. `model` must not have LoRA applied yet.

    If the model's vocabulary is `resized`, the adapter's embedding and LM head replace the model's even where they are
    not in `modules_to_save`.
    """
    name, config, file = locate_adapter(path)
    options, weights = read_options(read_json_object(config), str(config), model), WeightReader([file], name)
    # PEFT ignores a name that matches nothing, such as the `score` that some trainers always add.
    saved = tuple(wanted for wanted, modules in modules_named(options.modules_to_save, model).items() if modules)
    keys = assign_keys(weights, model, whole_modules(saved, model), name, resized=resized)
    if not keys.factors:
        raise InputError(f"{name} holds no LoRA factor for this model.")
    for own, key in (*keys.whole.items(), *keys.copies.items()):
        if own in model.tables and len(shape := weights.shapes[key]) == 2 and 0 < shape[0] < model.vocabulary:
            weights.resize(key, model.vocabulary)
    return PeftAdapter(name, options._replace(modules_to_save=saved), weights, keys)


def locate_adapter(path: str) -> tuple[str, Path, Path]:
    """Return the adapter's absolute path or Hub id, its config file and its weights file."""
    try:
        folder = Path(path).expanduser().absolute()
        if folder.name in (CONFIG_FILE, WEIGHTS_FILE):
            folder = folder.parent
        if folder.exists():
            return str(folder), *_in_folder(folder)
    except (OSError, RuntimeError) as error:  # RuntimeError is raised for an unknown ~user.
        raise InputError(f"lora.path: cannot open {path}: {error}") from None
    if not _HUB_ID.fullmatch(path):
        raise InputError(f"lora.path: there is no folder {folder}.")
    try:
        if snapshot := open_snapshot(path, CONFIG_FILE):
            snapshot.download([WEIGHTS_FILE, "tokenizer.json", "chat_template.jinja"])
            return str(snapshot.folder), *_in_folder(snapshot.folder)
        return path, *_on_hub(path)
    except InputError as error:
        raise InputError(f"lora.path: there is no folder {folder}. As a hub id: {error}") from None


def _in_folder(folder: Path) -> tuple[Path, Path]:
    if not (folder / CONFIG_FILE).is_file():
        inner = next(iter(sorted(folder.glob(f"*/{CONFIG_FILE}"))), None)
        advice = f" Did you mean {inner.parent}?" if inner else ""
        raise InputError(f"{folder} is not a PEFT adapter: it has no {CONFIG_FILE}.{advice}")
    if not (folder / WEIGHTS_FILE).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        advice = " To convert adapter_model.bin, load it with PEFT and call save_pretrained." if pickled else ""
        raise InputError(f"The adapter {folder} has no {WEIGHTS_FILE}.{advice}")
    return folder / CONFIG_FILE, folder / WEIGHTS_FILE


def _on_hub(name: str) -> tuple[Path, Path]:
    config = Repository(name, "main").file(CONFIG_FILE)
    # The cache names a snapshot's folder after its commit, so this takes both files from the same commit.
    weights = config and Repository(name, config.parent.name).file(WEIGHTS_FILE)
    if not config or not weights:
        raise InputError(f"{name} has no {WEIGHTS_FILE if config else CONFIG_FILE}.")
    return config, weights
