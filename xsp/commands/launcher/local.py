"""The built-in launcher: starts ranks on this machine, monitors them, and ensures that none outlives the command."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xsp.api.discovery import machine
from xsp.comm.watchdog import STALL_TIMEOUTS
from xsp.commands.failure import FAILED, Failure
from xsp.commands.launcher.cores import CoreAllocation, divide, usable_cores
from xsp.commands.launcher.rank import last_progress, reported_failures, write_work
from xsp.io.progress import IdleTimer
from xsp.launch.env import MSRUN_ROLE, Launch

_Process = subprocess.Popen[bytes]

_COMPACT_HEAP = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
"""Turns off glibc's small-block caches, which waste memory by keeping freed tensors' blocks from merging."""
_POLL_SECONDS = 0.05
_REPORT_WAIT_SECONDS = 5.0
"""How long the other ranks may run after one has died, so that they can report which collective it missed."""
_START_UP_SECONDS = 300.0
"""The least time that the ranks get to import their framework and connect, however short the time-out is."""
_KILL_WAIT_SECONDS = 10.0
"""How long to wait for killed ranks. A process cannot exit while it is blocked in a driver or on some file systems."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A rank must import the same modules as its parent. `python -m` would put the working directory first on the path.
_RANK_PROGRAM = (
    "import os, sys; sys.path[:] = os.environ.pop('XSP_PARENT_PATH').split(os.pathsep); "
    "from xsp.commands.launcher.rank import main; main()"
)


def run_ranks(
    world: int,
    prepare: Callable[[Path], Callable[[], None]],
    *,
    saves: bool = False,
    timeout: float = math.inf,
    pause: Callable[[float], None] = time.sleep,
    files: Sequence[int] = (),
) -> None:
    """Run `world` ranks until they finish, or raise the `Failure` that stopped them.

    `prepare` receives a private folder for any files that the ranks need. It returns the function that each rank runs,
    which must be picklable.

    Set `saves` if that function saves a checkpoint on SIGTERM. The first SIGTERM is then forwarded to the ranks, and
    only a second signal kills them.

    Set `timeout` to that of the ranks' watchdog, if they have one. The job then also ends if no watchdog can act,
    because all ranks are frozen or still starting.

    `pause` waits or works for some seconds between two polls. The ranks inherit the file descriptors `files`.
    """
    with _recording_signals() as signals, tempfile.TemporaryDirectory(prefix="xsp-") as name, ExitStack() as running:
        folder = Path(name)
        write_work(folder, prepare(folder))
        ranks: list[_Process] = []
        running.callback(_kill_ranks, ranks)
        for rank, cores in enumerate(divide(usable_cores(), world)):
            launch = Launch(rank, world, rank, world, f"file://{folder / 'rendezvous'}")
            ranks.append(_start(launch, cores, folder, files))
        _monitor(ranks, signals, folder, saves, timeout, pause)


@contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """Record stop signals in a list instead of raising, so that a second Ctrl-C cannot interrupt the cleanup."""
    recorded: list[int] = []
    before = {
        number: signal.signal(number, lambda received, _: recorded.append(received))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield recorded
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _runs_on_cpu() -> bool:
    chosen = os.environ.get("XSP_BACKEND", "").strip().endswith("-cpu")
    return chosen or not any(map(machine.count_devices, ("nvidia", "davinci")))


def _start(launch: Launch, cores: CoreAllocation, folder: Path, files: Sequence[int]) -> _Process:
    loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    environment = {
        "OMP_NUM_THREADS": str(cores.threads),
        **({"GLIBC_TUNABLES": _COMPACT_HEAP} if _runs_on_cpu() else {}),
        **os.environ,
        **launch.environment(),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "HCCL_SOCKET_IFNAME": loopback,
        "XSP_PARENT_PATH": os.pathsep.join(sys.path),
    }
    environment.pop(MSRUN_ROLE, None)  # msrun did not start these ranks, even if it started their parent.
    command = [sys.executable, "-c", _RANK_PROGRAM, str(folder), str(launch.rank)]
    with cores.inherited():
        # In its own session, a rank does not receive Ctrl-C, and can be killed together with its children.
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True, pass_fds=files)


def _monitor(
    ranks: list[_Process], signals: list[int], folder: Path, saves: bool, timeout: float, pause: Callable[[float], None]
) -> None:
    """Wait until all ranks have succeeded. Raise a `Failure` if one fails, all stall, or a signal stops the job."""
    forwarded, deadline, timer = 0, math.inf, IdleTimer()
    while True:
        if saves and signals == [signal.SIGTERM] and not forwarded:
            forwarded = 1
            for process in ranks:
                process.terminate()
        if len(signals) > forwarded:
            raise Failure.stopped_by(signals[0])
        statuses = [process.poll() for process in ranks]
        if all(status == 0 for status in statuses):
            return
        pause(_POLL_SECONDS)
        if forwarded and -signal.SIGTERM in statuses:  # The rank had not started training, so nothing was saved.
            raise Failure.stopped_by(signal.SIGTERM)
        if any(statuses) and len(signals) == forwarded:
            deadline, reports = (
                min(deadline, time.monotonic() + _REPORT_WAIT_SECONDS * saves),
                reported_failures(folder),
            )
            if reports or None not in statuses or time.monotonic() >= deadline:
                raise _root_cause([process.poll() for process in ranks], reported_failures(folder))
        _check_progress(folder, timer, timeout)


def _check_progress(folder: Path, timer: IdleTimer, timeout: float) -> None:
    """Raise a `Failure` if no rank has made progress, and their watchdogs have had the time to report it."""
    latest, limit = last_progress(folder), STALL_TIMEOUTS * timeout + _REPORT_WAIT_SECONDS
    if (idle := timer.poll(latest)) > (limit if latest else max(limit, _START_UP_SECONDS)):
        # A rank may have reported its stall, and then been unable to exit.
        raise next(iter(reported_failures(folder).values()), None) or Failure(
            f"No rank has {'made progress for' if latest else 'finished starting after'} {idle:.0f} s, so the job has "
            "stopped. A process may be frozen, or blocked on a disk or a device. If it is only slow, increase "
            "train.timeout."
        )


def _root_cause(statuses: list[int | None], reports: dict[int, Failure]) -> Failure:
    """Pick the failure to show, since one rank's failure also breaks the collectives of the others.

    A rank that died without a report is the likeliest cause. If there is none, the earliest report is.
    """
    for rank, status in enumerate(statuses):
        if status and rank not in reports and not (status == FAILED and reports):
            missed = [report.message for report in reports.values() if report.expected]
            return Failure(" ".join([f"Rank {rank} {_describe_exit(status)}", *missed[:1]]))
    rank, first = next(iter(reports.items()))
    return first if first.expected else Failure(f"Rank {rank}: {first.message}", expected=False)


def _describe_exit(status: int) -> str:
    if status > 0:
        return f"exited with status {status}."
    if -status == signal.SIGKILL:
        return (
            "was killed (SIGKILL). The usual cause is that the host ran out of memory. xsp plan shows the memory use "
            "per rank."
        )
    return f"was ended by signal {-status} ({signal.strsignal(-status)})."


def _kill_ranks(ranks: list[_Process]) -> None:
    """Kill all ranks with SIGKILL. They have nothing left to save, and a rank in a collective may ignore SIGTERM."""
    for process in ranks:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    for process in ranks:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=max(deadline - time.monotonic(), _POLL_SECONDS))
    if any(process.returncode for process in ranks) and sys.stdout.isatty():
        print(flush=True)  # Move past the line of the progress bar.
