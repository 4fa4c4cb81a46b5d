"""The degrees that suit both a job's ranks and its model. The grid's refusals know only one, the model's the other."""

from xsp.config.schema import ParallelConfig
from xsp.errors import InputError
from xsp.nn.model import Model
from xsp.train.job import grid_of


def working_degrees(parallel: ParallelConfig, world: int | None, model: Model) -> str:
    """A sentence that lists every change of one degree after which the layout works. Empty if there is none."""
    free = parallel.model_copy(update={"dp": "auto"}) if world else parallel
    ranks = world or (parallel.dp != "auto" and parallel.dp * parallel.sp)
    if not ranks or _works(free, world, model):
        return ""
    changes = []
    # Without a world, only ep has to divide anything.
    for axis in ("sp", "tp", "pp", "ep") if world else ("ep",):
        tried = (n for n in range(1, ranks + 1) if ranks % n == 0)
        if fits := [str(n) for n in tried if _works(free.model_copy(update={axis: n}), world, model)]:
            changes.append(f"{axis} can be {', '.join(fits)}")
    auto = ", with dp left to auto" * (free.dp != parallel.dp)
    return f"To suit both the ranks and the model{auto}, {'; or '.join(changes)}." if changes else ""


def _works(parallel: ParallelConfig, world: int | None, model: Model) -> bool:
    try:
        model.check(grid_of(parallel, world))
    except InputError:
        return False
    return True
