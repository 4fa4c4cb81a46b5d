"""The primitives that both frameworks compose in the same way, because of how CANN runs their usual operators."""

from xsp.api.ops import Ops, Tensor


class CannOps(Ops):
    launch_bound = True

    def matmul_into(
        self,
        target: Tensor,
        a: Tensor,
        b: Tensor,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        add: bool = False,
    ) -> None:
        """Not `addmm`. On a 910B that is a matmul and an addition too, with casts to float32 around the addition."""
        if alpha != 1:
            a, b = (a * alpha, b) if a.shape[0] * a.shape[1] < b.shape[0] * b.shape[1] else (a, b * alpha)
        if not add and self.dtype(target) == self.dtype(a) and all((*a.shape, *b.shape)):
            self.write_product(target, a, b, transpose_a, transpose_b)
        else:
            product = self.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
            (self.add_into if add else self.copy_into)(target, product)

    def write_product(self, target: Tensor, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> None:
        """A matmul whose output is `target`. The three have one dtype, and none is empty."""
        super().matmul_into(target, a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def sum_squares(self, x: Tensor) -> Tensor:
        """CANN casts all of a norm's input first. Written out, that pass is counted in a dry run."""
        return super().sum_squares(self.cast(x, "float32"))

    def sum_rows(self, x: Tensor) -> Tensor:
        """Row by row, since CANN's sum would first make a float32 copy of them all. Its addition needs no cast."""
        if x.shape[0] < 2 or self.dtype(x) == "float32":
            return Ops.sum_rows(self, x)
        first, *others = self.split(x, [1] * x.shape[0])
        total = self.cast(first, "float32")
        for row in others:
            self.add_into(total, row)
        return self.reshape(total, x.shape[1:])
