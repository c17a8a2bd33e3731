"""The one fused op that writes caches, as the fuse pass, alias analysis and the verifier see it."""

import pytest
from tiny_gguf import WINDOWED, write_tiny

import seamline
from seamline.errors import GraphError
from seamline.graph import Graph
from seamline.graph.alias import storage_of
from seamline.graph.fused_ops import RotateAndWrite
from seamline.graph.verifier import verify


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("heads") / "model.gguf", WINDOWED)


def fused_nodes(model, devices):
    graph = seamline.plan(model, devices=devices).phases["decode"].graph
    return graph, [node for node in graph.nodes if isinstance(node.op, RotateAndWrite)]


@pytest.mark.parametrize(
    ("devices", "count"), [("sim", 6), ("cuda@1GiB", 6), ("cpu", 6), ("sim/no-rotate-and-write", 0)]
)
def test_every_layer_fuses_where_the_device_has_the_op(model, devices, count):
    assert len(fused_nodes(model, devices)[1]) == count


def test_its_caches_stay_in_their_own_memory(model):
    graph, (fused, *_) = fused_nodes(model, "sim")
    homes = {pick.op.index: storage_of(pick) for pick in graph.users[fused]}
    assert [homes[index].node.name for index in range(3)] == ["blk.0.k_cache", "blk.0.v_cache", fused.name]


def test_the_verifier_follows_its_versions(model):
    graph, (fused, *_) = fused_nodes(model, "sim")
    upto = graph.nodes[: graph.nodes.index(fused) + 1]
    keys, values, _ = sorted(graph.users[fused], key=lambda pick: pick.op.index)
    verify(Graph((*upto, keys, values), {"keys": keys, "values": values}))
    for nodes, outputs, message in (
        ((keys,), {"keys": keys}, "next version is not picked"),
        ((keys, values), {"keys": keys}, "must be an output"),
        ((keys, keys.with_inputs(keys.inputs)), {}, "picked only once"),
        ((fused.with_inputs(fused.inputs),), {}, "an earlier write replaced"),
    ):
        with pytest.raises(GraphError, match=message):
            verify(Graph((*upto, *nodes), outputs))
