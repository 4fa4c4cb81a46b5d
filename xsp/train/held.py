"""Weights that are used together, laid out in one flat tensor that a group of ranks can cut into equal shares."""

from collections.abc import Sequence

from xsp.api.ops import Tensor, numpy_dtype
from xsp.api.transport import Pending
from xsp.comm.group import Group
from xsp.comm.mesh import Mesh
from xsp.nn.parameter import Piece
from xsp.train.loading import Read, load_flat


class Held:
    """If `scattered`, a rank keeps only its share, and the whole exists from `lend` until `take_back`."""

    def __init__(self, pieces: Sequence[Piece], mesh: Mesh, dtype: str, shares: Group, *, scattered: bool) -> None:
        self.pieces = sorted(pieces, key=lambda piece: not piece.parameter.decays)
        self.mesh, self.dtype, self.shares = mesh, dtype, shares
        self._scattered = scattered and shares.size > 1
        self._sizes = [piece.size for piece in self.pieces]
        share = -(-sum(self._sizes) // shares.size)
        self.own = range(share * shares.index, share * (shares.index + 1))
        self.padding = share * shares.size - sum(self._sizes)
        self._share: Tensor = None
        self._whole: Tensor = None
        self._views: dict[str, Tensor] = {}
        self._coming: Pending[Tensor] | None = None

    def load(self, read: Read, masters: Sequence[range] = ()) -> list[Tensor]:
        """Take the first values, and give those of the ranges `masters` in float32."""
        kept = self.own if self._scattered else range(len(self.own) * self.shares.size)
        wanted = [(kept, self.dtype), *((run, "float32") for run in masters)]
        values, *wide = load_flat(self.mesh.ops, self.pieces, read, wanted)
        if self._scattered:
            self._share = values
        else:
            self._set(values)
        return wide

    def start_setting(self, share: Tensor) -> Pending[None]:
        """Take new values, given this rank's share of them."""
        if self._scattered:
            self._share = share
            return Pending.ready(None)
        self._whole, self._views = None, {}
        return self.shares.all_gather(share).then(self._set)

    def _set(self, whole: Tensor) -> None:
        self._whole, self._views = whole, self.views(whole)

    def expect(self) -> None:
        """Start gathering for the next `lend`."""
        if self._scattered and not self._coming:
            self._coming = self.shares.all_gather(self._share)

    def lend(self) -> dict[str, Tensor]:
        self.expect()
        if self._coming:
            gathered, self._coming = self._coming.wait(), None
            if self._whole is None:  # The transport's own buffer may be one that cannot be released.
                self._whole = self.mesh.ops.copy(gathered)
            else:
                self.mesh.backend.device.refill(self._whole, gathered)
            return self.views(self._whole)
        return self._views

    def take_back(self) -> None:
        """A graph may still refer to the weights. It finds them again in the same tensor at the next `lend`."""
        if self._scattered:
            self.mesh.backend.device.release(self._whole)

    @property
    def size(self) -> int:
        """Its bytes between loans."""
        shares = 1 + self.shares.size * bool(self._coming) if self._scattered else self.shares.size
        return len(self.own) * shares * numpy_dtype(self.dtype).itemsize

    def views(self, whole: Tensor) -> dict[str, Tensor]:
        """By parameter name, of any tensor that is laid out like the weights."""
        ops = self.mesh.ops
        parts = zip(self.pieces, ops.split(whole, [*self._sizes, self.padding]), strict=False)
        return {piece.name: ops.reshape(part, piece.shape) for piece, part in parts}
