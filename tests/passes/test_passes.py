"""Each pass, by what it prints."""

import re
from dataclasses import replace

import numpy as np
import pytest
from op_cases import Maker, attention, modified_attention, ops_of
from tiny_gguf import EXPERTS, LLAMA, relative_error, some_tokens, write_tiny

import seamline
from seamline import GraphError
from seamline.backends.devices import open_devices
from seamline.graph import F32, I32, Builder, Symbol, ops
from seamline.graph.printer import format_graph
from seamline.passes import memory
from seamline.passes.memory import Arena
from seamline.passes.memory_check import check_memory
from seamline.passes.pipeline import run_passes
from seamline.passes.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("passes") / "llama.gguf")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("passes") / "experts.gguf", EXPERTS)


def lines(plan, after, layer, phase="prefill"):
    """The lines of the nodes that do work, with single spaces."""
    text = format_graph(plan.phases[phase].stages[after], layer).replace(f"blk.{layer}.", "")
    idle = re.compile(r"= (weight|cache|reshape|pick)\b")
    return [" ".join(line.split()) for line in text.splitlines() if not idle.search(line)]


def names(printed):
    return [line.split()[0].removeprefix("%") for line in printed]


def op_names(printed):
    return [line.partition(" = ")[2].split()[0] for line in printed]


def test_precision_keeps_f32_for_scores_residuals_gated_products_and_router_logits(llama, experts):
    printed = lines(seamline.plan(llama), "precision", 0)
    wide = names(line for line in printed if "{f32}" in line)
    assert set(wide) == {
        "scores",
        "scale",
        "mask",
        "attn_output",
        "add",
        "ffn_gate",
        "silu",
        "ffn_up",
        "mul",
        "ffn_down",
        "add_1",
    }
    assert {"attn_norm", "attn_q", "rope", "softmax", "values", "ffn_norm"} <= set(names(printed)) - set(wide)
    assert "ffn_gate_inp" in names(line for line in lines(seamline.plan(experts), "precision", 0) if "{f32}" in line)


def test_high_precision_marks_every_matmul(llama):
    printed = lines(seamline.plan(llama, precision="high"), "precision", 0)
    assert op_names(line for line in printed if "{a16}" in line) == ["linear"] * 7


def test_a_dense_layer_fuses(llama):
    ops = ops_of(seamline.plan(llama).phases["prefill"].graph, 1)
    assert [op for op in ops if not re.search("rope|write", op)] == [
        "linear prologue",
        "attention",
        "linear epilogue",
        "linear prologue epilogue",
        "linear epilogue",
    ]


def test_experts_fuse_their_gate_unless_they_are_borrowed(experts):
    ops = ops_of(seamline.plan(experts).phases["prefill"].graph, 1)
    routed = [
        "rms_norm",
        "linear",
        "top_k",
        "route_weights",
        "expert_linear epilogue",
        "expert_linear",
        "matmul",
        "add",
    ]
    assert ops[-len(routed) :] == routed
    streamed = seamline.plan(experts, devices="sim", cpu_moe=4).phases["prefill"].graph
    assert [len(n.op.weight_matrices(n.inputs)) for n in streamed.nodes if n.op.name == "expert_linear"][:3] == [1] * 3


@pytest.mark.parametrize(
    ("build", "wide"),
    [
        (lambda g, x, normed: g.sigmoid(x), False),
        (lambda g, x, normed: g.tanh(x) * 300 * normed, False),
        (lambda g, x, normed: g.clamp(x, -7, 7) * g.clamp(x, -7, 7), False),
        (lambda g, x, normed: g.where(x > 0, normed, 0), False),
        (lambda g, x, normed: g.sigmoid(x) * x, True),
        (lambda g, x, normed: g.minimum(x, 7), True),
        (lambda g, x, normed: g.exp(normed), True),
        (lambda g, x, normed: 1 / normed, True),
        (lambda g, x, normed: normed**4, True),
        (lambda g, x, normed: g.linear(normed, g.weight("a", [8, 8])) ** 2, True),
    ],
)
def test_precision_follows_ranges_through_expressions(build, wide):
    g = Builder()
    x = g.input("x", [3, 8])
    graph = g.finish(y=g.linear(build(g, x, g.rms_norm(x, g.weight("n", [8]), 1e-5)), g.weight("w", [2, 8])))
    marked = run_passes(graph, Target({device.name: device for device in open_devices("reference")})).stages[
        "precision"
    ]
    assert marked.outputs["y"].inputs[0].precision.wide == wide


@pytest.mark.parametrize(
    "options", [{"gpu_layers": 0}, {"kv_offload": False}, {"override_tensor": "w[01]=CPU"}], ids=str
)
def test_a_weight_that_meets_the_scores_does_not_draw_them_from_their_cache(options):
    m = Maker()
    graph = m.g.finish(y=modified_attention(m, (40,), (40,)))
    with seamline.compile(graph, m.weights, devices="sim", strict=True, **options) as program:
        assert "attention" in ops_of(program.plan.phases["run"].graph)
        actual = program(**m.inputs)["y"]
    with seamline.compile(graph, m.weights, devices="reference") as reference:
        assert relative_error(actual, reference(**m.inputs)["y"]) < 5e-3


def test_a_chain_ends_where_a_value_is_wanted_elsewhere_and_at_its_size_limit():
    m = Maker()
    shared = m.g.exp(m.floats(3, 8) * 0.5)
    long = short = m.g.tanh(shared) + shared
    for _ in range(100):
        long = long * 1.01
    with seamline.compile(m.g.finish(a=long, b=short, c=m.g.concat([shared, -shared]) * 2), devices="cpu") as program:
        assert ops_of(program.plan.phases["run"].graph) == ["map", "map", "map", "map", "map", "scale"]
        results, values = program(**m.inputs), np.exp(m.inputs["x0"] * 0.5)
    assert relative_error(results["a"], (np.tanh(values) + values) * 1.01**100) < 1e-5
    assert relative_error(results["c"], np.hstack([values, -values]) * 2) < 1e-6


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (lambda m, scores: scores - m.g.max(scores), "not changed value by value"),
        (lambda m, scores: m.kept.append(scores) or scores, "used elsewhere too"),
    ],
)
def test_attention_that_stays_unfused_says_why(score_mod, reason):
    m = Maker()
    m.kept = []
    attended = attention(m, (3,), (9,), score_mod=lambda scores, _: score_mod(m, scores))
    with seamline.compile(m.g.finish(y=attended, **dict(zip("z", m.kept, strict=False))), devices="cpu") as program:
        (warning,) = program.plan.warnings
    assert "cpu does not fuse attention: its scores" in warning and reason in warning


@pytest.mark.parametrize(
    ("released", "gone"),
    [
        *((name, "prologue") for name in ("norm_linear", "prologue")),
        *((name, "epilogue") for name in ("linear_add", "linear-activation", "norm_gated_linear", "epilogue")),
        ("route", "top_k"),
        ("combine_experts", "matmul"),
        ("rms-norm", "rms_norm"),
    ],
)
def test_a_device_refuses_an_op_by_its_released_name(experts, released, gone):
    def on_the_card(devices):
        nodes = seamline.plan(experts, devices=devices).phases["decode"].graph.nodes
        return {name for node in nodes if node.device == "sim:0" for name in node.op.refusable_as()}

    assert gone in on_the_card("sim") - on_the_card(f"sim/no-{released}")


@pytest.mark.parametrize("model", ["llama", "experts"])
def test_the_last_layer_works_only_on_wanted_rows_after_its_attention(model, request):
    plan = seamline.plan(request.getfixturevalue(model))
    printed = lines(plan, "drop_rows", len(plan.layers) - 1)
    after_attention = printed[names(printed).index("values") + 1 :]
    assert len(after_attention) > 8
    assert all("[R," in line and "[T," not in line for line in after_attention)


def test_each_kind_of_placement_has_its_reason(llama):
    options = {"devices": "sim/no-rope", "gpu_layers": 2, "override_tensor": r"blk\.2\.ffn_up=CPU"}
    why = {
        (row["phase"], row["node"]): (row["device"], row["reason"].partition("; fused")[0])
        for row in seamline.plan(llama, **options).why("")
    }
    assert why["decode", "take_rows"] == ("cpu", "the input stays on the host")
    assert why["decode", "blk.0.add"] == ("cpu", "with its weight")
    assert why["prefill", "blk.0.add"] == ("sim:0", "offloaded: a host weight, and a large batch")
    assert why["decode", "blk.1.attention"] == ("sim:0", "with its cache")
    assert why["decode", "blk.1.rope"] == ("cpu", "fell back: sim:0 declined rope: /no-rope was asked for")
    assert why["decode", "blk.2.ffn_up"] == ("cpu", r"pinned by the user (blk\.2\.ffn_up=CPU)")


def test_a_weightless_op_goes_where_the_fewest_bytes_cross(experts):
    plan = seamline.plan(experts, devices="sim", cpu_moe=4)
    moved = {
        row["op"]: row["device"]
        for row in plan.why(r"^blk\.1\.")
        if row["phase"] == "decode" and "fewest" in row["reason"]
    }
    assert moved.keys() >= {"matmul"}
    assert set(moved.values()) == {"cpu"}
    assert {row["device"] for row in plan.why(r"^blk\.1\.mul") if row["phase"] == "decode"} == {"cpu"}
    assert len(plan.phases["decode"].splits) == 2 * 4 + 1


def test_transfers_are_explicit_and_a_value_crosses_once(llama):
    printed = lines(seamline.plan(llama, devices="sim", gpu_layers=2), "split", 1, "decode")
    assert [line for line in printed if "= transfer" in line] == [
        "%blk.0.add_1@sim:0 : f32[T,64] = transfer %blk.0.add_1 sim:0 from cpu"
    ]


def test_only_the_experts_in_use_are_streamed(experts, monkeypatch):
    with seamline.load(experts, devices="reference") as llm:
        wanted, chosen = llm.logits([7] * 32), llm.read([7] * 32, "blk.0.route_result")["blk.0.route_result"]
    with seamline.load(experts, devices="sim", cpu_moe=1) as llm:
        sim, sent = llm.plan.trial.devices["sim:0"], []
        upload = sim.upload_weight
        monkeypatch.setattr(
            sim, "upload_weight", lambda tensor, data, experts: (sent.append(experts), upload(tensor, data, experts))
        )
        assert relative_error(llm.logits([7] * 32), wanted) < 5e-3
        assert sent == [sorted(chosen[0])] * 3
        assert relative_error(llm.logits([7] * 31), wanted[:31]) < 5e-3
        llm.generate([9, 9], max_tokens=3, ignore_eos=True)
        assert len(sent) == 3, "small batches and decode stream nothing"


@pytest.mark.parametrize("devices", ["sim/no-rope", "sim/no-attention", "cpu/no-rope"])
def test_strict_makes_a_fallback_an_error(llama, devices):
    assert len(seamline.plan(llama, devices=devices).warnings) == 1
    with pytest.raises(seamline.UnsupportedError, match=r"strict allows no fallback.*/no-"):
        seamline.plan(llama, devices=devices, strict=True)


def test_an_op_that_nobody_runs_is_named(llama):
    with pytest.raises(
        seamline.UnsupportedError, match=r"No device runs blk\.0\.rope\. sim:0 declined.*reference declined"
    ):
        seamline.plan(llama, devices="sim/no-rope,reference/no-rope")


def test_three_thousand_nodes_on_alternating_devices():
    g = Builder()
    x = g.input("x", [3, 8])
    for _ in range(1500):
        x = g.activation(x * 1.001, "relu")
    graph, values = g.finish(y=x), np.random.default_rng(0).standard_normal((3, 8))
    with seamline.compile(graph, devices="sim/no-activation,cpu/no-scale") as split, seamline.compile(graph) as single:
        assert len(split.plan.phases["run"].splits) == 3000
        assert np.array_equal(split(x=values)["y"], single(x=values)["y"])
        assert relative_error(single(x=values)["y"], np.maximum(values, 0) * 1.001**1500) < 1e-3


def test_a_split_with_forty_inputs():
    m = Maker()
    parts = [m.g.activation(m.floats(3, 8), "relu") for _ in range(40)]
    with seamline.compile(m.g.finish(y=sum(parts[1:], parts[0])), devices="sim/no-activation,cpu/no-add") as program:
        assert [len(split.transfers) for split in program.plan.phases["run"].splits] == [0, 40]
        assert relative_error(program(**m.inputs)["y"], sum(np.maximum(x, 0) for x in m.inputs.values())) < 1e-6


def test_the_memory_check_catches_an_overlap_and_a_small_arena(llama):
    phase = seamline.plan(llama).phases["prefill"]
    arena = phase.arenas["cpu"]
    by_name = {block.storage.node.name: block for block in arena.blocks if block.storage.result == 0}
    clashing = [
        replace(b, offset=by_name["blk.0.add_1"].offset) if b is by_name["blk.1.attention"] else b for b in arena.blocks
    ]
    with pytest.raises(GraphError, match="is overwritten before"):
        check_memory(phase.graph, {"cpu": Arena(2 * arena.size, clashing)}, phase.target.devices)
    with pytest.raises(GraphError, match="outside the arena"):
        check_memory(phase.graph, {"cpu": Arena(arena.size - 256, arena.blocks)}, phase.target.devices)


def test_the_arena_does_not_grow_with_depth(tmp_path):
    shallow, deep = (seamline.plan(write_tiny(tmp_path / f"{n}.gguf", replace(LLAMA, layers=n))) for n in (3, 12))
    assert shallow.to_dict()["devices"][0]["compute"] == deep.to_dict()["devices"][0]["compute"]


@pytest.mark.parametrize("skipped", ["drop_rows", "precision", "fuse"])
def test_a_skipped_pass_changes_the_graph_but_not_the_logits(llama, skipped):
    with seamline.load(llama) as usual, seamline.load(llama, skip_passes=[skipped]) as without:
        assert str(usual.plan.phases["prefill"].graph) != str(without.plan.phases["prefill"].graph)
        assert relative_error(without.logits(some_tokens(40)), usual.logits(some_tokens(40))) < 1e-3


def test_planning_runs_the_memory_check(llama, monkeypatch):
    monkeypatch.setattr(memory, "_pack", lambda blocks, _: Arena(1 << 30, [replace(b, offset=0) for b in blocks]))
    with pytest.raises(GraphError, match="is overwritten before"):
        seamline.plan(llama)


class TestCacheOrder:
    """Keys are written, scored, and written again before the values are weighed."""

    def build(self, overwrite, other_positions=False):
        m = Maker()
        g, tokens = m.g, m.symbol("T", 4)
        slots = m.ints(range(4), tokens)
        keys, values = (
            g.write_rows(g.cache(n, n, (1, 32, 1, 32), F32), m.floats(tokens, 1, 32), slots) for n in ("keys", "values")
        )
        at = (m.ints([[0]], 1, 1), m.ints([0] * 4, tokens), slots)
        queries = g.activation(m.floats(tokens, 1, 32), "relu")
        scores = g.apply(ops.Scores(None, Symbol("S", 32)), queries, keys, *at)
        if overwrite:
            g.write_rows(keys, m.floats(tokens, 1, 32), slots)
        seen = m.ints([0] * 4, tokens) if other_positions else slots
        return g.finish(y=g.apply(ops.Values(None), g.softmax(g.apply(ops.Mask(None), scores, seen)), values, *at)), m

    @pytest.mark.parametrize(("overwrite", "other_positions"), [(True, False), (False, True), (False, False)])
    def test_attention_fuses_only_where_that_keeps_the_result(self, overwrite, other_positions):
        graph, m = self.build(overwrite, other_positions)
        with (
            # The queries come from the host, so the card has the second write ready before the scores.
            seamline.compile(graph, devices="sim/no-activation") as program,
            seamline.compile(graph, devices="reference", skip_passes=["fuse"]) as reference,
        ):
            assert ("attention" in [row["op"] for row in program.plan.why("")]) == (
                not overwrite and not other_positions
            )
            assert (
                len([w for w in program.plan.warnings if "does not fuse attention" in w]) == overwrite + other_positions
            )
            assert relative_error(program(**m.inputs)["y"], reference(**m.inputs)["y"]) < 5e-3


def test_what_the_head_reads_is_safe_from_its_own_earlier_nodes():
    g = Builder()
    x, rows = g.input("x", [Symbol("T", 8), 64]), g.input("rows", [Symbol("R", 8)], I32)
    early = g.softmax(g.softmax(g.take_rows(x, rows)))
    graph = g.finish(y=early + g.take_rows(g.permute(g.copy(g.permute(x, 1, 0)), 1, 0) * 2.0, rows))
    devices = {device.name: device for device in open_devices("reference")}
    phase = run_passes(graph, Target(devices, skip_passes=frozenset(["drop_rows"])), repeat_input="rows")
    assert 0 < len(phase.repeatable) < len(graph.nodes)
    phase.verify()


def test_an_epilogue_may_read_one_weight_through_two_views():
    m = Maker()
    bound, chosen = m.weight(5), m.ints([[1], [0]], 2, 1)
    product = m.g.expert_linear(m.floats(2, 8), m.weight(2, 5, 8), chosen)
    graph = m.g.finish(y=m.g.clamp(product, m.g.reshape(bound, 1, 5), m.g.reshape(bound, 1, 5)))
    with seamline.compile(graph, m.weights, devices="cpu", strict=True) as program:
        assert ops_of(program.plan.phases["run"].graph) == ["expert_linear epilogue"]
        assert np.array_equal(program(**m.inputs)["y"], np.tile(m.weights["w0"].astype(np.float32), (2, 1, 1)))
