"""What attention sends, and when."""

import math

import numpy as np
import pytest

import xsp
from tests.support.attention import SLOW_LINKS
from xsp.comm.mesh import Mesh
from xsp.comm.record import Calls
from xsp.layout.grid import SEQUENCE, Grid
from xsp.layout.hardware import A100, ASCEND_910B, CPU
from xsp.layout.launch import Launch
from xsp_torch import shapes

DIM = 128
every_hardware = pytest.mark.parametrize("hardware", [A100, ASCEND_910B, CPU], ids=["A100", "910B", "CPU"])


def rehearse(lengths, heads, kv_heads, grid, rank, hardware, watch=None):
    """One rank's collectives in forward and in backward, on shapes alone."""
    backend = shapes.load(Launch())
    backend.device.hardware = hardware
    mesh, calls = Mesh.connect(backend, grid, backend.join(Launch(rank, grid.world), 1)), Calls()
    mesh.record.listeners.append(calls)
    shard = xsp.pack([{"input_ids": np.zeros(length, int)} for length in lengths]).shard(mesh)
    inputs = [mesh.ops.zeros([len(shard), count, DIM], "bfloat16") for count in (heads, kv_heads, kv_heads)]
    shard.derived("same pack", lambda: None)
    if watch:
        watch(mesh)
    outputs, pullback = mesh.ops.vjp(lambda *qkv: [xsp.attention(*qkv, shard)], inputs)
    forward = list(calls)
    pullback(outputs)
    assert {call.dtype for call in calls} <= {"bfloat16"}
    return forward, calls[len(forward) :]


def times_fewer_than_ulysses(lengths, heads, kv_heads, hardware):
    """In forward, and with backward. Ulysses sends Q, the output, and a KV head to each rank that uses it."""
    ranks = [rehearse(lengths, heads, kv_heads, Grid(sp=8), rank, hardware) for rank in range(8)]
    forward, backward = (
        sum(math.prod(call.shape) for calls in way for call in calls) for way in zip(*ranks, strict=True)
    )
    ulysses = sum(lengths) * (2 * heads + 2 * max(kv_heads, 8)) * DIM * 7 / 8
    return ulysses / forward, 2 * ulysses / (forward + backward)


@every_hardware
@pytest.mark.parametrize("tokens", [4096, 131072])
def test_two_kv_heads_of_one_document_send_far_less_than_ulysses(hardware, tokens):
    forward, both = times_fewer_than_ulysses([tokens], 32, 2, hardware)
    assert forward >= 2.5
    assert both >= 2


@every_hardware
def test_short_documents_send_a_tenth_of_ulysses(hardware):
    for seed in range(3):
        lengths = np.random.default_rng(seed).integers(200, 800, 65).tolist()
        assert min(times_fewer_than_ulysses(lengths, 32, 8, hardware)) >= 10


def test_documents_that_lie_inside_one_shard_do_not_move():
    assert rehearse([100, 156, 256] * 4, 32, 8, Grid(sp=4), 1, A100) == ([], [])


def test_ulysses_sends_q_k_and_v_in_one_all_to_all_with_only_the_kv_head_that_a_rank_uses():
    for rank in range(8):
        inputs, outputs = rehearse([64], 32, 2, Grid(sp=8, attention="ulysses"), rank, A100)[0]
        assert (sum(inputs.receive), sum(outputs.receive)) == (56 * (4 + 1 + 1), 8 * 28)


def test_waves_of_query_heads_bring_their_kv_head_once():
    forward, _ = rehearse([64], 32, 2, Grid(sp=8, attention="ulysses"), 0, SLOW_LINKS)
    assert sorted(sum(call.receive) for call in forward) == [56] * 7 + [56 * 3]


def test_in_a_ring_keys_come_from_one_rank_at_a_time_both_ways():
    forward, backward = rehearse([800], 8, 2, Grid(sp=8, attention="ring"), 3, A100)
    assert [np.flatnonzero(call.receive).tolist() for call in forward] == [[2], [1], [0], [7], [6], [5], [4]]
    assert max(sum(call.receive) for call in forward + backward) == 100 * 2 * 2


@pytest.mark.parametrize("options", [{"attention": "ring"}, {"attention": "ulysses"}, {}], ids=str)
def test_the_next_exchange_is_in_flight_during_all_but_the_last_kernel_call(options):
    flying, at_calls = set(), []

    def watch(mesh):
        communicator, kernel = mesh.group(SEQUENCE).communicator, mesh.kernels.attention_forward
        plain = communicator.all_to_all

        def all_to_all(*given):
            flying.add(token := object())
            return plain(*given).then(lambda x: flying.discard(token) or x)

        communicator.all_to_all = all_to_all
        mesh.kernels.attention_forward = lambda *given: at_calls.append(bool(flying)) or kernel(*given)

    rehearse([800], 64, 4, Grid(sp=4, **options), 3, SLOW_LINKS, watch)
    assert len(at_calls) >= 4
    assert all(at_calls[:-1])
    assert not flying


def test_a_rings_indices_on_the_device_shrink_with_sp():
    def uploaded(sp):
        sizes = []

        def watch(mesh):
            plain = mesh.ops.from_numpy
            mesh.ops.from_numpy = lambda array: sizes.append(array.size) or plain(array)

        rehearse([4096], 8, 2, Grid(sp=sp, ring=sp), 1, A100, watch)
        return sum(sizes)

    assert uploaded(16) <= 0.3 * uploaded(4)
