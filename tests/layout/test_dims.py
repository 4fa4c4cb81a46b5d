from collections import defaultdict
from itertools import chain, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xsp.errors import InputError
from xsp.layout.dims import AXES, DP_SP, SELF, SP, STAGE, TP, WORLD, GroupSpec, ParallelDims
from xsp.layout.shard_dim import EvenShardDim, ShardDim
from xsp.nn.init import ZEROS
from xsp.nn.parameter import Parameter
from xsp.train.optim.zero import ZeroConfig


def test_tp_is_innermost_and_pp_outermost():
    dims = ParallelDims(dp=2, sp=3, tp=2, pp=2)
    assert [dims.index(axis, 21) for axis in ("pp", "dp", "sp", "tp")] == [1, 1, 1, 1]
    assert dims.groups(SP)[:3] == ((0, 2, 4), (1, 3, 5), (6, 8, 10))
    assert dims.groups(DP_SP)[3] == (13, 15, 17, 19, 21, 23)


def test_an_axis_of_size_one_has_groups_of_one():
    assert ParallelDims(dp=2).groups(GroupSpec(("tp",))) == ((0,), (1,))


def test_a_group_can_be_part_of_an_axis():
    assert ParallelDims(dp=2, tp=4).groups(GroupSpec(("tp",), (0, 0, 1, 1))) == ((0, 1), (2, 3), (4, 5), (6, 7))


def test_an_unknown_axis_lists_the_known_ones():
    with pytest.raises(InputError, match="Known: dp, ep, pp, sp, tp"):
        ParallelDims().index("sharding", 0)


def test_invalid_degrees_are_rejected_with_the_valid_ones():
    assert ParallelDims.fit(6, sp=3) == ParallelDims(dp=2, sp=3)
    with pytest.raises(InputError, match=r"is 6, but sp 4 needs a multiple of 4\..*sp can be 1, 2, 3, 6"):
        ParallelDims.fit(6, sp=4)
    with pytest.raises(InputError, match=r"tp can be 1, 2, 3, 6\."):
        ParallelDims.fit(6, tp=4)


@st.composite
def parallel_dims(draw, order):
    ranks_left, degrees = 2048, {}
    for axis in draw(st.permutations(AXES)):
        degrees[axis] = draw(st.sampled_from([n for n in (1, 2, 3, 4, 6, 8, 16, 32, 128) if n <= ranks_left]))
        ranks_left //= degrees[axis]
    data = degrees["dp"] * degrees["sp"]
    return ParallelDims(
        **degrees, ep=draw(st.sampled_from([n for n in range(1, data + 1) if data % n == 0])), order=order
    )


def partition(keys):
    """Group the ranks by their keys."""
    found = defaultdict(list)
    for rank, key in enumerate(keys):
        found[key].append(rank)
    return {tuple(ranks) for ranks in found.values()}


@pytest.mark.parametrize("order", list(permutations(AXES)), ids=" ".join)
@given(data=st.data())
@settings(deadline=None, max_examples=3)
def test_every_group_exists_under_every_order(order, data):
    assert_groups(data.draw(parallel_dims(order)))


def test_every_group_exists_among_2048_ranks():
    assert_groups(ParallelDims(dp=64, sp=2, tp=4, pp=4, ep=32, order=("sp", "pp", "tp", "dp")))


def assert_groups(dims):
    coords = [dict(zip(dims.order, at, strict=True)) for at in product(*(range(dims.degrees[a]) for a in dims.order))]
    assert [{axis: dims.index(axis, rank) for axis in AXES} for rank in range(dims.world)] == coords
    for group_spec in (SELF, SP, TP, DP_SP, STAGE, WORLD):
        others = [axis for axis in AXES if axis not in group_spec.axes]
        assert set(dims.groups(group_spec)) == partition(tuple(coord[axis] for axis in others) for coord in coords)

    experts = [dims.index("ep", rank) for rank in range(dims.world)]
    assert sorted(chain(*dims.groups(dims.experts))) == list(range(dims.world))
    for ranks in dims.groups(dims.experts):
        assert [experts[rank] for rank in ranks] == list(range(dims.ep))
        assert len({(coords[rank]["pp"], coords[rank]["tp"]) for rank in ranks}) == 1

    weight = Parameter(
        "*", (dims.ep, dims.tp), ZEROS, tp_dim=ShardDim(dims.tp, ""), axis=1, experts=EvenShardDim(dims.ep, "")
    )
    grad_group = weight.shard(dims, 0).grad_group
    assert set(dims.groups(grad_group)) == partition(
        (p["pp"], p["tp"], e) for p, e in zip(coords, experts, strict=True)
    )
    shard_groups, replicas = (
        dims.groups(group_spec) for group_spec in ZeroConfig(3, dims.sp).shard_and_replica_groups(grad_group, dims)
    )
    shard_position = {
        rank: (number, index) for number, ranks in enumerate(shard_groups) for index, rank in enumerate(ranks)
    }
    grad_group_of = {rank: number for number, ranks in enumerate(dims.groups(grad_group)) for rank in ranks}
    assert all(len({grad_group_of[rank] for rank in ranks}) == 1 for ranks in shard_groups)
    assert set(replicas) == partition((grad_group_of[rank], shard_position[rank][1]) for rank in range(dims.world))

    for stage in range(min(dims.pp - 1, 3)):
        pairs = {ranks for ranks in dims.groups(dims.pp_neighbors(stage)) if coords[ranks[0]]["pp"] == stage}
        assert len(pairs) == dims.world // dims.pp
        assert all(coords[later] == coords[earlier] | {"pp": stage + 1} for earlier, later in pairs)


def test_interleaving_needs_virtual_stages():
    with pytest.raises(InputError, match="pp_chunks is 1"):
        ParallelDims(pp=2, pp_schedule="interleaved")
