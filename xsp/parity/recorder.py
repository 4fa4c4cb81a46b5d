"""Making a backend's record, of one job or of families' small copies. Every rank of the mesh calls these."""

import platform
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from xsp.api.backend import Backend
from xsp.comm.mesh import Mesh
from xsp.errors import InputError
from xsp.layout.grid import Grid
from xsp.parity.inputs import hashes
from xsp.parity.measure import measure
from xsp.parity.record import JOB, Case, Record
from xsp.parity.small import small_job
from xsp.train.job import Job
from xsp.train.report import layout


def record_job(job: Job, mesh: Mesh) -> Record:
    wanted = job.config.train.dtype
    # Left to themselves, two CPUs could choose different dtypes.
    exact = wanted == "auto" and not mesh.backend.device.accelerator
    dtype = mesh.backend.choose_dtype("float32" if exact else wanted)
    return _record(mesh.backend, [_case(JOB, JOB, job, mesh, dtype)], [])


def record_families(mesh: Mesh, families: Iterable[str]) -> Record:
    """Their small copies, split if the mesh has several ranks."""
    device, split = mesh.backend.device, " split" if mesh.grid.world > 1 else ""
    dtypes = ["float32", *(["bfloat16"] if device.accelerator and "bfloat16" in device.dtypes else [])]
    cases, left_out, meshes = [], [], {mesh.grid: mesh}
    for family in families:
        with tempfile.TemporaryDirectory(prefix="xsp-") as folder:
            try:
                job = small_job(family, mesh.grid.world, Path(folder))
            except InputError as error:
                left_out.append(f"{family}{split}: {error}")
                continue
            if job.grid not in meshes:
                meshes[job.grid] = Mesh.connect(mesh.backend, job.grid, mesh.transport)
            cases += [_case(f"{family} {dtype}{split}", family, job, meshes[job.grid], dtype) for dtype in dtypes]
    return _record(mesh.backend, cases, left_out)


def alone(mesh: Mesh) -> Mesh:
    """This rank as a job of its own."""
    return Mesh.connect(mesh.backend, Grid(), None)


def joined(first: Record, second: Record) -> Record:
    return replace(first, cases=first.cases + second.cases, left_out=first.left_out + second.left_out)


def _case(name: str, job_name: str, job: Job, mesh: Mesh, dtype: str) -> Case:
    if mesh.rank == 0:
        print(f"Running {name} on {mesh.backend.name}, {layout(mesh.grid)}", file=sys.stderr, flush=True)
    mesh.kernels.used.clear()
    sketches = measure(job, mesh, dtype)
    kernels = {kernel: sorted(used) for kernel, used in mesh.kernels.used.items()}
    return Case(name, job_name, dtype, layout(mesh.grid), hashes(job), kernels, sketches)


def _record(backend: Backend, cases: list[Case], left_out: list[str]) -> Record:
    return Record(backend.name, {**backend.versions, "python": platform.python_version()}, cases, left_out)
