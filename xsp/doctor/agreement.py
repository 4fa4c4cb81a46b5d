"""Whether all ranks have the same versions, settings and job."""

import hashlib
import json
import re
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from xsp.doctor.board import Board
from xsp.doctor.finding import Finding, Status
from xsp.words import abridged, counted, ranks_text

Facts = Mapping[str, Mapping[str, str]]
"""One rank's "versions", "settings" and "job"."""

_OWN_TO_A_NODE = re.compile(r"VISIBLE_DEVICES|DEVICE_ID|_IFNAME|_IF_IP|_HCA|_HOSTID|_FILE$|_LOG_PATH|_WORK_PATH")
_MUST_AGREE = re.compile(
    r"XSP_KERNELS|NCCL_(ALGO|PROTO|NET|IB_DISABLE|BUFFSIZE|(MIN|MAX)_(NCHANNELS|CTAS))"
    r"|HCCL_(ALGO|BUFFSIZE|DETERMINISTIC|OP_EXPANSION_MODE)"
)
"""Those that shape a collective at both of its ends. Others, such as NCCL_IB_GID_INDEX, may suit one node."""
_ADVICE = {
    "versions": "Use one image or environment on every node.",
    "settings": "Set it alike on every node, or on none.",
    "job": "Give every rank the same config and overrides.",
}
_MOST_HOSTS = 4
_MAY_DIFFER = "Unless the nodes need different values, set it alike on every node."


def compare_ranks(board: Board, facts: Facts) -> tuple[list[Finding], bool]:
    """The findings, on rank 0 alone, and for all ranks whether they have one job and so can go on."""
    # Ranks are mostly alike, so each distinct set of facts travels once.
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
    board.post(f"facts-{digest}", facts)
    places = board.gather("places", [socket.gethostname(), digest])
    distinct = {key: board.read(f"facts-{key}") for key in {key for _, key in places}}
    findings = differences([host for host, _ in places], [distinct[key] for _, key in places]) if places else []
    return findings, board.announce("one job", all(other["job"] == facts["job"] for other in distinct.values()))


def differences(hosts: Sequence[str], ranks: Sequence[Facts]) -> list[Finding]:
    found = [finding for kind in _ADVICE for finding in _of_kind(kind, hosts, [facts[kind] for facts in ranks])]
    everyone = f"{counted(len(ranks), 'rank')} on {counted(len(set(hosts)), 'node')}"
    return found or [Finding("nodes", "agreement", "ok", f"{everyone}: the same versions, settings and job.")]


def _of_kind(kind: str, hosts: Sequence[str], ranks: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    for name in sorted({name for values in ranks for name in values if not _OWN_TO_A_NODE.search(name)}):
        holders = defaultdict(list)
        for rank, values in enumerate(ranks):
            holders[values.get(name, "absent")].append(rank)
        if len(holders) > 1:
            status: Status = "failed" if _must_agree(kind, name) else "warning"
            sides = [f"{value} on {ranks_text(some)} ({_hosts_text(hosts, some)})" for value, some in holders.items()]
            advice = _MAY_DIFFER if (kind, status) == ("settings", "warning") else _ADVICE[kind]
            yield Finding("nodes", name, status, f"It is {'; '.join(sides)}.", advice)


def _must_agree(kind: str, name: str) -> bool:
    if kind == "settings":
        return bool(_MUST_AGREE.fullmatch(name))
    return not name.endswith("-driver")


def _hosts_text(hosts: Sequence[str], ranks: Sequence[int]) -> str:
    return abridged(list(dict.fromkeys(hosts[rank] for rank in ranks)), _MOST_HOSTS)
