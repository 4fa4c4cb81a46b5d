"""`xsp plan`: estimate a job's memory, steps, sequence split and traffic, and search for the best parallel layout."""

import json
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from xsp.commands.failure import FAILED, INVALID_INPUT, Failure
from xsp.tools.check import report
from xsp.tools.check.request import Findings, validate
from xsp.tools.parity.files import check_writable, write_file
from xsp.tools.parity.report import Outputs
from xsp.tools.plan import text
from xsp.tools.plan.explanation import ExplainedJob, explain
from xsp.tools.plan.layouts import memory_budget
from xsp.tools.plan.search import Ranking, search

_KEYS = (
    "steps",
    "steps_per_epoch",
    "warmup_steps",
    "data",
    "split",
    "memory",
    "traffic",
    "bubble",
    "work",
    "balance",
    "imbalance",
    "estimated_seconds",
)
_JSON_NAMES = {
    "capacity": "card",
    "cu_seqlens": "bounds",
    "documents_per_pack": "documents_a_pack",
    "dry_run_memory": "rehearsed_memory",
    "tokens_after_first_document": "tokens_after_an_edge",
}
"""The fields whose released JSON key differs from their name."""
_INTERNAL = ("offload_bytes",)


def plan(
    arguments: Sequence[str], world: int | None, target: str | None, as_json: bool, searches: bool, picture: Path | None
) -> None:
    """Print the report on a job or, with `searches`, on its best layout. Raise Failure if there are problems."""
    found, given, best, ranking, status = Findings(), None, None, None, INVALID_INPUT
    if picture:
        found.attempt(Outputs(plot=picture).check)
        found.attempt(lambda: check_writable("--plot", picture))
    request = validate(arguments, world, target, found)
    if request and searches:
        found.attempt(lambda: memory_budget(request))
    warnings_for_any_layout = list(found.warnings)
    if request and not found.problems:
        given, status = explain(request, found), FAILED
    if given and searches:
        ranking, best = _search(given, warnings_for_any_layout)
    if as_json:
        fields = report.json_fields(request, found) | _explanation_fields(given)
        if searches:
            fields |= {"search": _jsonable(ranking), "best": best and _best_fields(best)}
        print(json.dumps(fields, indent=2), flush=True)
    elif given:
        print(text.search_report(given, ranking, best) if ranking else text.job_report(given), flush=True)
    if given and picture:
        from xsp.tools.plan.plot import plot

        title = "Best layout" if best else "Layout as given"
        write_file(picture, plot(best or given, title, picture.suffix[1:].lower()))
    if found.problems:
        raise Failure("\n".join(report.bullet_list("problem", found.problems)), status)


def _search(given: ExplainedJob, warnings: list[str]) -> tuple[Ranking, ExplainedJob | None]:
    """Rank the layouts and explain the best one. What goes wrong is added to the findings of `given`."""
    found = given.found
    if found.too_large:  # This is the usual reason to search, so it must not fail the command.
        details = found.problems.pop().removesuffix(f" {report.SEARCH_HINT}")
        found.warnings.append(f"The layout as given does not fit. {details}")
        found.too_large = False
    ranking, winner = search(given.request)
    if not winner:
        found.problems.append(" ".join(text.nothing_fits(given.request, ranking)))
        return ranking, None
    winner_found = Findings(warnings=warnings)
    best = explain(winner, winner_found)
    found.problems += [f"With the best layout: {problem}" for problem in winner_found.problems]
    return ranking, best


def _explanation_fields(job: ExplainedJob | None) -> dict[str, Any]:
    known = _jsonable(job.explanation) | asdict(job.explanation.steps) if job else {}
    known |= known["balance"][job.request.config.parallel.balance] if job else {}
    return {key: known.get(key) for key in _KEYS}


def _best_fields(best: ExplainedJob) -> dict[str, Any]:
    """Return the JSON that `xsp plan` prints for the job with the best layout's arguments added."""
    return report.json_fields(best.request, best.found) | _explanation_fields(best)


def _jsonable(value: Any) -> Any:
    """Convert dataclasses and named tuples to dicts, and each range to [start, stop]."""
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, dict):
        return {name: _jsonable(member) for name, member in value.items()}
    if is_dataclass(value) or hasattr(value, "_asdict"):
        fields = vars(value) if is_dataclass(value) else value._asdict()
        fields = {name: member for name, member in fields.items() if name not in _INTERNAL}
        return {_JSON_NAMES.get(name, name): _jsonable(member) for name, member in fields.items()}
    return [_jsonable(member) for member in value] if isinstance(value, list | tuple) else value
