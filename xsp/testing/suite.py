"""All checks, in the one order that every rank runs them."""

from collections.abc import Iterator

from xsp.comm.mesh import Mesh
from xsp.testing import autograd, collectives, experts, kernels, ops, pointwise
from xsp.testing.check import Check, NonconformanceError

_PARTS = (
    ("ops", ops),
    ("autograd", autograd),
    ("kernels", kernels),
    ("kernels", pointwise),
    ("experts", experts),
    ("collectives", collectives),
)


def outcomes(mesh: Mesh) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and why it failed on this rank, or None."""
    for check in _checks(mesh):
        try:
            check.run(mesh)
        except NonconformanceError as error:
            yield check.name, str(error)
        except Exception as error:  # A framework's own error is a finding too.
            yield check.name, f"{type(error).__name__}: {error}"
        else:
            yield check.name, None


def _checks(mesh: Mesh) -> Iterator[Check]:
    """Every check, in each dtype of the device."""
    for dtype in mesh.backend.device.dtypes:
        for part, module in _PARTS:
            for check in module.checks(dtype):
                yield Check(f"{part}: {check.name} ({dtype})", check.run)
