"""The command `python -m benchmarks [BENCHMARK ...]`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import (
    balance,
    delta,
    dpo,
    jobs,
    long_tail,
    machine,
    memory,
    planning,
    sharded,
    startup,
    step_time,
    tokenizing,
    traffic,
    watchdog,
)
from benchmarks.options import Options
from xsp.errors import XspError

_BENCHMARKS = {
    "long": step_time.long,
    "short": step_time.short,
    "even": step_time.even,
    "frameworks": step_time.frameworks,
    "delta": delta.delta,
    "dpo": dpo.dpo,
    "traffic": traffic.traffic,
    "balance": balance.balance,
    "dealing": long_tail.dealing,
    "uneven": jobs.uneven,
    "saving": jobs.saving,
    "planning": planning.planning,
    "memory": memory.memory,
    "sharded": sharded.sharded,
    "record": watchdog.overhead,
    "startup": startup.startup,
    "tokenize": tokenizing.tokenize,
}


def main() -> None:
    given = _arguments()
    rows, file = given.pop("rows") or _BENCHMARKS, given.pop("json")
    try:
        _run(list(rows), Options(**given), file)
    except XspError as error:
        sys.exit(str(error))


def _run(rows: list[str], options: Options, file: Path | None) -> None:
    found: dict[str, Any] = {"machine": machine.describe(), "options": vars(options), "rows": {}}
    for name, text in found["machine"].items():
        print(f"{name:<9} {text}")
    for benchmark in rows:
        print(f"\n{benchmark}", flush=True)
        for result in _BENCHMARKS[benchmark](options):
            print(result, flush=True)
            found["rows"].setdefault(benchmark, []).append(result._asdict())
            if file:  # After each result, so that a later failure loses nothing.
                file.write_text(json.dumps(found, indent=1) + "\n")


def _arguments() -> dict[str, Any]:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Benchmark xsp against other implementations.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(_BENCHMARKS)}; by default all")
    add("--model", default=Options.model, help="a folder or hub id, for the step-time benchmarks")
    add("--layers", type=_count, help="keep only this many layers")
    add("--tokens", type=_count, help="tokens per step")
    add("--ranks", type=_count, default=Options.ranks, help="the number of ranks; for step times, the sp degree")
    add("--warmup", type=int, default=Options.warmup, help="untimed steps per implementation")
    add("--rounds", type=_count, default=Options.rounds, help="timed steps per implementation")
    add(
        "--only",
        type=lambda text: tuple(text.split(",")),
        default=(),
        help=f"a subset of {','.join(step_time.IMPLEMENTATIONS)}",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON, with each step's measurements")
    given = parser.parse_args()
    for names, known in ((given.rows, _BENCHMARKS), (given.only, step_time.IMPLEMENTATIONS)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if given.warmup < 0:
        parser.error("--warmup must be 0 or more")
    if given.json and not given.json.parent.is_dir():
        parser.error(f"--json: there is no folder {given.json.parent}")
    return vars(given)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


if __name__ == "__main__":
    main()
