"""`python -m benchmarks [ROW ...]`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import balance, delta, machine, memory, planning, race, record, sharded, startup, traffic
from benchmarks.options import Options
from xsp.errors import XspError

_ROWS = {
    "long": race.long,
    "short": race.short,
    "even": race.even,
    "frameworks": race.frameworks,
    "delta": delta.delta,
    "traffic": traffic.traffic,
    "balance": balance.balance,
    "planning": planning.planning,
    "memory": memory.memory,
    "sharded": sharded.sharded,
    "record": record.record,
    "startup": startup.startup,
}


def main() -> None:
    given = _arguments()
    rows, file = given.pop("rows") or _ROWS, given.pop("json")
    try:
        _run(list(rows), Options(**given), file)
    except XspError as error:
        sys.exit(str(error))


def _run(rows: list[str], options: Options, file: Path | None) -> None:
    found: dict[str, Any] = {"machine": machine.describe(), "options": vars(options), "rows": {}}
    for name, text in found["machine"].items():
        print(f"{name:<9} {text}")
    for row in rows:
        print(f"\n{row}", flush=True)
        for figure in _ROWS[row](options):
            print(figure, flush=True)
            found["rows"].setdefault(row, []).append(figure._asdict())
            if file:  # After each figure, so that a later failure loses nothing.
                file.write_text(json.dumps(found, indent=1) + "\n")


def _arguments() -> dict[str, Any]:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure xsp beside its peers.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(_ROWS)}; by default all")
    add("--model", default=Options.model, help="a folder or hub id, for the rows that time steps")
    add("--layers", type=_count, help="keep only this many layers")
    add("--tokens", type=_count, help="the tokens of a step")
    add("--ranks", type=_count, default=Options.ranks, help="ranks that share the pack of a timed step")
    add("--warmup", type=int, default=Options.warmup, help="untimed steps of each contender")
    add("--rounds", type=_count, default=Options.rounds, help="timed steps of each contender")
    add("--only", type=lambda text: tuple(text.split(",")), default=(), help=f"some of {','.join(race.CONTENDERS)}")
    add("--json", type=Path, metavar="FILE", help="also write the figures, with every step's reading")
    given = parser.parse_args()
    for names, known in ((given.rows, _ROWS), (given.only, race.CONTENDERS)):
        if strangers := [name for name in names if name not in known]:
            parser.error(f"{strangers[0]!r} is none of {', '.join(known)}")
    if given.warmup < 0:
        parser.error("--warmup must be 0 or more")
    if given.json and not given.json.parent.is_dir():
        parser.error(f"--json: there is no folder {given.json.parent}")
    return vars(given)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


if __name__ == "__main__":
    main()
