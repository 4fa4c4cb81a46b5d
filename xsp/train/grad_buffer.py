"""The flat buffer into which a bucket's gradients are written."""

from xsp.api.ops import Ops, Tensor
from xsp.sequence.boxes import overlap, united


class GradBuffer:
    """It exists from the first write until `take`, and is never zero-filled first.

    While each element has one term it is of the weights' `dtype`, which loses nothing. A second term makes it float32.
    """

    def __init__(self, ops: Ops, size: int, dtype: str) -> None:
        self._ops, self._size, self._dtype = ops, size, dtype
        self.accumulates = False
        """More terms are known to come, so it is float32 from the first."""
        self.values: Tensor | None = None
        self._written: list[range] = []

    def target(self, elements: range) -> tuple[Tensor, bool]:
        """Where these elements' gradient goes, and whether to add to what is there."""
        ops, add = self._ops, any(overlap(elements, written) for written in self._written)
        if self.values is None:
            self.values = ops.empty([self._size], "float32" if self.accumulates else self._dtype)
        if add:
            self.values = ops.cast(self.values, "float32")
            self._clear_unwritten(elements)
        self._written = united([*self._written, elements])
        return ops.narrow(self.values, 0, elements), add

    def take(self) -> Tensor:
        """All of it, with zeros for the padding and for weights that got no gradient."""
        self.target(range(0))
        self._clear_unwritten(range(self._size))
        values = self.values
        self.drop()
        return values

    def drop(self) -> None:
        self.values, self._written = None, []

    def _clear_unwritten(self, elements: range) -> None:
        starts, stops = [0, *(run.stop for run in self._written)], [*(run.start for run in self._written), self._size]
        for gap in map(range, starts, stops):
            if unwritten := overlap(gap, elements):
                self._ops.clear(self._ops.narrow(self.values, 0, unwritten))
