"""The conformance suite as a task for a rank."""

from xsp.testing.suite import outcomes


def failures(mesh):
    return {name: why for name, why in outcomes(mesh) if why is not None}
