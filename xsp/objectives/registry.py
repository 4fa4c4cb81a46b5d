"""The registry of objectives, and the validation of the `objective` section of a config."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from xsp.api.discovery.registry import Registry
from xsp.config.schema import ObjectiveConfig
from xsp.config.settings import shown
from xsp.errors import InputError, raise_problems
from xsp.objectives.base import Objective

OBJECTIVES = Registry(
    "objective",
    "xsp.objectives",
    ".",
    {
        "sft": "xsp.objectives.sft:SFT",
        "dpo": "xsp.objectives.preference:DPO",
        "reward": "xsp.objectives.preference:Reward",
        "distill": "xsp.objectives.distill:Distill",
        "policy": "xsp.objectives.policy:Policy",
    },
)
_LOSSES = {"grpo": "policy", "ppo": "policy", "gspo": "policy", "ipo": "dpo", "simpo": "dpo"}


def objective_of(section: ObjectiveConfig) -> Objective:
    """Return the objective that a config selects, or raise one InputError for all of its invalid keys."""
    if (owner := _LOSSES.get(section.name)) and section.name not in OBJECTIVES.names():
        raise InputError(f"{section.name} is a loss. Set objective.name={owner} objective.loss={section.name}.")
    kind = OBJECTIVES.load(section.name)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"The objective {section.name!r} must be a subclass of xsp.objectives.Objective.")
    try:
        return kind.model_validate(section.model_extra or {})
    except ValidationError as error:
        raise_problems(dict.fromkeys(text for detail in error.errors() for text in _problem(detail, kind, section)))
        raise


def with_defaults(section: ObjectiveConfig) -> ObjectiveConfig:
    """Return the section with every key of its objective, so that a run records them all."""
    return ObjectiveConfig(name=section.name, **objective_of(section).model_dump(mode="json"))


def _problem(detail: Mapping[str, Any], kind: type[Objective], section: ObjectiveConfig) -> Iterator[str]:
    if not detail["loc"]:
        yield str(detail["ctx"]["error"])
        return
    key, name, values = detail["loc"][0], section.name, section.model_extra or {}
    if field := kind.model_fields.get(key):
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        expected = f"one of {', '.join(map(str, choices))}" if choices else field.description
        found = f"is {shown(values[key])}" if key in values else "is not set"
        yield f"objective.{key} {found}" + (f", but must be {expected}." if expected else f": {detail['msg']}.")
    else:
        near = difflib.get_close_matches(key, ["name", *kind.model_fields], n=1)
        keys = f"Its keys are {', '.join(kind.model_fields)}." if kind.model_fields else "It has no keys."
        yield f"objective.{key} is not a key of objective.name={name}. {f'Did you mean {near[0]!r}?' if near else keys}"
