"""Taking a run folder: one live run at a time, and one that all ranks see."""

import errno
import fcntl
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from xsp.comm.mesh import Mesh
from xsp.comm.together import together
from xsp.errors import InputError, reporting

_LOCK, _PROOF = ".lock", ".claim"
_MOST_LAG = 60.0
"""Seconds for which a network file system may show another node an old listing."""


@contextmanager
def claimed(folder: Path, mesh: Mesh, timeout: float, warn: Callable[[str], None]) -> Iterator[None]:
    """The lock is the system's own, so it ends with rank 0's process however that ends."""
    mesh.record.move("taking the run folder")
    with ExitStack() as held:
        token = together(mesh, partial(_take, folder, held, warn) if mesh.rank == 0 else str)[0]
        together(mesh, partial(_look, folder, token, mesh.rank, min(timeout, _MOST_LAG)))
        yield


def _take(folder: Path, held: ExitStack, warn: Callable[[str], None]) -> str:
    token = f"process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}"
    with reporting(f"Cannot use output.dir {folder}", InputError):
        folder.mkdir(parents=True, exist_ok=True)
        lock = held.enter_context((folder / _LOCK).open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = _proof(folder).partition("\n")[0] or "another process"
            raise InputError(
                f"{folder} is in use by a live run, {owner}. Stop it, or choose another output.dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warn(f"The file system of {folder} has no locks, so nothing keeps a second run out of it.")
        # A file of its own: on NFS, closing any descriptor of the locked file would let go of the lock.
        (folder / _PROOF).write_text(token, encoding="utf-8")
    return token


def _look(folder: Path, token: str, rank: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _proof(folder) != token:
        if time.monotonic() > deadline:
            raise InputError(
                f"Rank {rank}, on {socket.gethostname()}, does not see in {folder} what rank 0 has written. Every rank "
                "writes its part of a checkpoint, so output.dir must be on a file system that all nodes share."
            )
        time.sleep(0.2)


def _proof(folder: Path) -> str:
    with suppress(OSError, ValueError):
        return (folder / _PROOF).read_text(encoding="utf-8")
    return ""
