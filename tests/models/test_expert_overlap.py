"""The order and the size of expert parallelism's all-to-alls."""

from unittest import mock

import pytest

from tests.support import dryruns, jobs, layouts
from tests.support.experts import deepseek
from xsp.api.kernels import Kernels
from xsp.api.transport import Pending
from xsp.comm.group import Group
from xsp.layout.dims import ParallelDims
from xsp.nn import flat_weights


def exchanges_in_flight(mesh, folder):
    """For forward and backward: the all-to-alls in flight during the shared expert, and during each chunk."""
    mesh = layouts.reconnected(mesh, ParallelDims(dp=2, ep=2), {})
    trainer, flying, seen = jobs.trainer_of(mesh, folder, ["parallel.ep=2"]), set(), {}
    (layer,) = (layer for layer in trainer._model.layers[-1].layers() if hasattr(layer, "shared"))
    start, width = Group.all_to_all, layer.shared.down.inputs

    def all_to_all(*arguments):
        flying.add(pending := start(*arguments))
        return Pending(lambda: (flying.remove(pending), pending.wait())[1])

    def noting(owner, name, label, wanted=lambda *_: True):
        real = getattr(owner, name)

        def call(*arguments):
            if wanted(*arguments) and mesh.recorder.place.startswith(trainer._model.layers[-1].name):
                seen.setdefault(label, []).append(len(flying))
            return real(*arguments)

        return mock.patch.object(owner, name, call)

    with (
        mock.patch.object(Group, "all_to_all", all_to_all),
        noting(layer.shared, "partial_sum", "shared"),
        noting(Kernels, "grouped_matmul", "experts"),
        noting(Kernels, "grouped_weight_gradient", "experts backward"),
        noting(flat_weights.Matrix, "linear_gradient", "shared backward", lambda _, dy, x, *rest: x.shape[1] == width),
    ):
        trainer.forward_backward(*jobs.micro_batches(mesh, [[jobs.documents(30, seed=n)] for n in range(2)]))
    return seen


def test_an_all_to_all_is_in_flight_during_the_shared_expert_and_every_grouped_matmul(ranks):
    for seen in ranks(exchanges_in_flight, deepseek(), dp=2):
        assert seen["shared"] == [2]
        assert seen["experts"] == seen["experts backward"] == [1] * 4
        assert seen["shared backward"][0] > 0


@pytest.mark.parametrize("tp_sequence_parallel", [True, False])
def test_a_tp_group_sends_each_token_once(tp_sequence_parallel):
    def rows(tp):
        dims = ParallelDims(dp=2, tp=tp, ep=2, tp_sequence_parallel=tp_sequence_parallel)
        calls = [call for rank in range(tp) for call in dryruns.calls(dryruns.small("qwen3_moe"), dims, rank)]
        return sum(
            sum(call.send) for call in calls if call.collective == "all_to_all" and call.channel.name != "WEIGHTS"
        )

    assert rows(2) == pytest.approx(rows(1), rel=0.02)
