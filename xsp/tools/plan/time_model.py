"""A cost model that turns a dry run's FLOPs and bytes into seconds. Its rough estimates serve only to rank layouts."""

from dataclasses import replace

from xsp.api.backend import Work
from xsp.comm.flight_recorder import CollectiveRecord
from xsp.layout.hardware import Hardware
from xsp.sequence.attention import AttentionWork
from xsp.tools.dryrun import Phase


def compute_seconds(work: Work, hardware: Hardware) -> float:
    """Estimate the time of `work`. The host, the device and offloading run side by side, so the slowest counts.

    The scans of the delta rule count only as kernel launches.
    """
    device = (work.matmul_flops + work.attention_flops) / hardware.flops + work.other_bytes / hardware.memory_bw
    copies = work.offload_bytes / hardware.host_bw
    return max(device, copies, work.launches * hardware.launch) + work.host_syncs * hardware.latency


def slowest_rank_work(*phases: Phase) -> Work:
    """Sum the work of the phases, with the attention FLOPs of the busiest sp rank, for which the other ranks wait."""
    plans = [plan for phase in phases for plan in phase.reported if isinstance(plan, AttentionWork)]
    attention = sum(max(map(plan.flops, range(len(plan.plan.tiles)))) for plan in plans)
    return replace(sum((phase.work for phase in phases), Work()), attention_flops=attention)


def collective_seconds(entry: CollectiveRecord, rank: int, hardware: Hardware) -> float:
    """Estimate the time that `rank` spends in a collective, from the slower of its intra- and inter-node traffic."""
    nodes = [hardware.node_of(member) for member in entry.ranks]
    own_node = hardware.node_of(rank)
    local_ranks = nodes.count(own_node)
    local_bw = min(hardware.intra_node_bw, hardware.p2p_bw * max(local_ranks - 1, 1))
    if entry.send:
        sent_rows = sum(rows for rows, member in zip(entry.send, entry.ranks, strict=True) if member != rank)
        remote_rows = sum(rows for rows, node in zip(entry.send, nodes, strict=True) if node != own_node)
        remote = remote_rows / max(sent_rows, 1)
    else:  # A ring collective spreads a node's outgoing bytes over its ranks, each of which has its own NIC.
        remote = 1 / local_ranks if local_ranks < len(nodes) else 0
    return hardware.latency + entry.sent * max(remote / hardware.inter_node_bw, (1 - remote) / local_bw)
