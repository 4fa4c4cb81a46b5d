"""One rank's part in making a record, whether xsp or another launcher started it."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from xsp.comm.mesh import init
from xsp.layout.launch import Launch
from xsp.parity.record import Record
from xsp.parity.recorder import alone, joined, record_families, record_job
from xsp.train.families import FAMILIES
from xsp.train.job import Job


def record_as_rank(job: Job | None, launch: Launch, *, with_unsplit: bool = False) -> Record | None:
    """Rank 0 is given the record. With no job, the small copies run split over all ranks."""
    if launch.rank:
        logging.getLogger("xsp").setLevel(logging.ERROR)
    with _output_aside():
        if job:
            mesh = job.join()
            record = record_job(job, mesh)
        else:
            mesh, families = init(sp=launch.world), FAMILIES.names()
            record = record_families(mesh, families)
            if with_unsplit and launch.world > 1 and mesh.rank == 0:
                record = joined(record_families(alone(mesh), families), record)
        mesh.barrier()
        mesh.close()
    return record if mesh.rank == 0 else None


@contextmanager
def _output_aside() -> Iterator[None]:
    """Vendors' libraries write to standard output, which is kept for the result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
