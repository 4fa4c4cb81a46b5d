"""`xsp.init`: load the backend, join the other ranks and create the process groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from xsp.api.discovery.select import load_backend
from xsp.api.selfcheck import check_kernels, check_kernels_at_first_use
from xsp.comm.control import require_agreement
from xsp.comm.flight_recorder import CommTimer, FlightRecorder
from xsp.comm.mesh import Channel, Mesh, is_strict, standard_groups
from xsp.errors import InputError
from xsp.launch import Launch
from xsp.layout.dims import WORLD, ParallelDims


def init(
    *,
    dp: int | None = None,
    sp: int = 1,
    attention: str = "auto",
    ring: int | None = None,
    timeout: float = 600.0,
    deterministic: bool = False,
) -> Mesh:
    """Initialize the backend and the process groups, and return this rank's mesh.

    XSP_BACKEND selects the backend, and the launcher sets the ranks. Without a launcher there is one rank. Each pack is
    split across `sp` ranks (context parallelism), and `dp` defaults to the world size divided by `sp`. `attention` and
    `ring` have the same meaning as the config keys `parallel.attention` and `parallel.ring`. `timeout` is the time
    limit of a collective in seconds.
    """
    dims_for = partial(ParallelDims.fit, dp=dp, sp=sp, attention=attention, ring=ring)
    mesh = join(dims_for, timeout=timeout, deterministic=deterministic, check_all_kernels=True)
    mesh.recorder.enter_scope("a call after xsp.init")
    return mesh


def join(
    dims_for: Callable[[int], ParallelDims],
    *,
    timeout: float = 600.0,
    deterministic: bool = False,
    facts: Mapping[str, str] | None = None,
    check_all_kernels: bool = False,
) -> Mesh:
    """Do what `init` does, for any layout. `dims_for` maps the world size to the parallel degrees.

    `facts` are named values, such as settings, that must be equal on all ranks. A fused kernel is checked at its first
    use, unless `check_all_kernels` is set. A user's own loop needs that, because a check that ran inside its autocast
    or activation checkpointing would be disturbed by them.
    """
    launch = Launch.from_environment() or Launch()
    backend = load_backend(launch)
    if deterministic:
        backend.device.make_deterministic()
    transport = backend.join(launch, timeout)
    try:
        dims = dims_for(transport.world if transport else 1)
    except InputError:
        if transport:
            transport.close()
        raise
    if backend.device.accelerator and check_all_kernels:
        check_kernels(backend)
    elif backend.device.accelerator:
        check_kernels_at_first_use(backend, ring=dims.dp * dims.sp > 1 and not dims.only_ulysses)
    # Create only the world group at first, because ranks with different layouts would hang while creating the others.
    mesh = Mesh(
        backend, dims, transport.rank if transport else 0, transport, {}, FlightRecorder(), CommTimer(backend.device)
    )
    mesh = mesh.including([(Channel.WEIGHTS, WORLD)])
    if facts is not None:
        try:
            require_agreement(
                mesh, {**facts, "the backend": backend.name, "XSP_CHECK": "strict" if is_strict() else "unset"}
            )
        # All ranks raise here. If process groups are left open, gloo can abort when Python exits.
        except InputError:
            mesh.close()
            raise
    mesh = mesh.including(standard_groups(dims))
    # Attention plans and gradient reductions depend on the number of ranks per node, so all ranks must agree on it.
    smallest = int(mesh.gather_numbers([launch.local_world if launch.world > 1 else dims.world]).min())
    if smallest < min(dims.world, backend.device.hardware.devices_per_node):
        backend.device.hardware = replace(backend.device.hardware, devices_per_node=smallest)
    return mesh
