"""Approximate speeds of GPUs, NPUs and their interconnects, for the attention planner's cost model and for MFU."""

import re
from dataclasses import dataclass

# The first matching pattern is used. NVIDIA's figures are its data sheets' rates without sparsity, and for float32
# without TF32, which torch disables by default. Ascend has no data sheets. Its figures count only matrix units, like
# NVIDIA's: cores x clock x 8,192 FLOPs per cycle. An A3 card (910_93xx) has two dies, and each die is one device.
_DENSE_TERAFLOPS: dict[str, dict[str, float]] = {
    r"\bMIG\b": {},  # A MIG instance is only part of a GPU.
    r"\bA[18]00\b": {"bfloat16": 312, "float32": 19.5},
    r"\bH[128]00\b.*\bNVL\b": {"bfloat16": 835, "float32": 60},
    r"\bH[18]00\b.*\bPCIe\b": {"bfloat16": 756, "float32": 51},
    r"\bH[128]00\b": {"bfloat16": 989, "float32": 67},
    r"910(B1|_939[12])\b": {"bfloat16": 363.7},  # 24 cores at 1,850 MHz
    r"910(B2C?|_938[12])\b": {"bfloat16": 353.9},  # 24 cores at 1,800 MHz
    r"910(B3|_9372)\b": {"bfloat16": 294.9},  # 20 cores at 1,800 MHz
    r"910(B4|_936[12])\b": {"bfloat16": 245.8},  # 20 cores at 1,500 MHz
}


def peak_flops(device_name: str, dtype: str) -> float | None:
    """Return the peak dense FLOP/s for the device name that the driver reports, or None if it is unknown."""
    for pattern, rates in _DENSE_TERAFLOPS.items():
        if re.search(pattern, device_name, re.IGNORECASE):
            return rates[dtype] * 1e12 if dtype in rates else None
    return None


@dataclass(frozen=True)
class Hardware:
    """The speeds that attention and its collectives can reach, in FLOP/s and in bytes/s per direction.

    These numbers determine the attention plans, so all ranks of a job must use the same ones.
    """

    flops: float
    intra_node_bw: float
    """The total bandwidth from one device to all other devices of its node."""
    p2p_bw: float
    """The bandwidth between two devices of the same node."""
    inter_node_bw: float
    latency: float
    """The fixed cost of one collective, in seconds."""
    kv_budget_bytes: float
    """The limit on the size of all-gathered K and V. Above it, the planner uses ring attention."""
    devices_per_node: int = 8
    memory_bw: float = 1.7e12
    """The memory bandwidth that elementwise kernels reach, reads and writes together."""
    launch: float = 10e-6
    """The host time to launch one kernel, in seconds."""
    host_bw: float = 20e9
    """The bandwidth of copies between the device and pinned host memory. The default is for PCIe 4.0 x16."""

    def node_of(self, rank: int) -> int:
        return rank // self.devices_per_node


A100 = Hardware(160e12, intra_node_bw=240e9, p2p_bw=240e9, inter_node_bw=22e9, latency=60e-6, kv_budget_bytes=4e9)
ASCEND_910B = Hardware(
    160e12,
    intra_node_bw=160e9,
    p2p_bw=23e9,
    inter_node_bw=22e9,
    latency=100e-6,
    kv_budget_bytes=3e9,
    memory_bw=1.2e12,
    launch=20e-6,
)
CPU = Hardware(
    100e9, intra_node_bw=0.3e9, p2p_bw=0.3e9, inter_node_bw=0.3e9, latency=2e-3, kv_budget_bytes=0.5e9, memory_bw=10e9
)
