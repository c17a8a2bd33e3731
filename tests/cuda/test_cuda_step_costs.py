"""What a token costs beside its arithmetic: launches, uploads, and the bytes that come back."""

from dataclasses import replace

import numpy as np
import pretend_cuda
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from op_cases import Maker
from tiny_gguf import EXPERTS, LLAMA, write_tiny

import seamline
from seamline.backends.cuda.lowering import call_of
from seamline.backends.cuda.lowering.call import Count
from seamline.backends.cuda.transfers import Transfers
from seamline.backends.interface import Best
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.graph import Symbol
from seamline.graph.ops import TakeRows
from seamline.graph.splits import needs_kernel

WIDE = replace(LLAMA, layers=1, vocab=3000)
GEMMA = replace(SHAPES["gemma-3-12b"], layers=6)


def launches(plan, phase, bucket, layer):
    nodes = (node for node in plan.phases[phase].graph.nodes if needs_kernel(node) and node.layer == layer)
    return plan.trial.devices["cuda:0"].traits.work([(call_of(node), 0) for node in nodes], bucket)


def planned(model, mix, folder, devices="cuda@80GiB/sm90", **options):
    write_shape(model, mix, folder / "model.gguf")
    return seamline.plan(folder / "model.gguf", devices=devices, context=4096, **options)


@pytest.mark.parametrize(
    ("model", "mix", "most"),
    [
        ("llama-3.1-8b", "Q4_K_M", 6),
        ("gemma-3-12b", "Q4_K_M", 6),
        pytest.param(replace(GEMMA, width=2560, ffn=10240, heads=8, kv_heads=4), "Q4_K_M", 6, id="gemma-3-4b"),
        pytest.param(replace(GEMMA, width=1152, ffn=6912, heads=4, kv_heads=1), "Q8_0", 6, id="gemma-3-1b"),
        ("phi-3-mini", "Q4_0", 6),
        ("qwen3-0.6b", "Q8_0", 6),
        ("qwen3-30b-a3b-4l", "Q4_K_M", 7),
        ("gpt-oss-20b-8l", "MXFP4", 8),
        ("granite-1b-a400m", "Q4_K_M", 7),
        ("gemma-4-26b-a4b", "Q4_K_M", 9),
    ],
)
def test_a_layer_of_a_published_model_decodes_in_few_launches(model, mix, most, tmp_path):
    plan = planned(model, mix, tmp_path)
    assert max(len(launches(plan, "decode", 1, layer)) for layer in plan.layers) <= most
    assert len(plan.phases["decode"].splits) == 1


@pytest.mark.parametrize(
    ("model", "by_layer"),
    [
        ("qwen3.5-4b", {0: 8, 3: 6}),
        ("qwen3.5-35b-a3b", {0: 11, 3: 9}),
        ("granite-4.0-h-1b", {0: 7, 5: 6}),
        ("gemma-4-e2b", {1: 8, 19: 8}),
        ("deepseek-v2-lite-6l", {0: 10, 1: 13}),
        ("inkling-2-mini-8l", {0: 16}),
    ],
)
def test_layers_with_more_stages_take_the_launches_that_the_manual_gives(model, by_layer, tmp_path):
    plan = planned(model, "Q4_K_M", tmp_path)
    assert {layer: len(launches(plan, "decode", 1, layer)) for layer in by_layer} == by_layer


@pytest.mark.parametrize("tokens", [8, 16, 32])
def test_a_small_batch_fills_a_large_card(tokens, tmp_path):
    for launch in launches(planned("llama-3.1-8b", "Q4_K_M", tmp_path), "prefill", tokens, 0):
        assert launch.kernel not in ("attention.attention", "matmul.matmul") or np.prod(launch.grid) >= 256


@pytest.mark.parametrize(
    ("tied", "spare", "device"), [(True, 0, "cuda:0"), (False, 0, "cpu"), (False, 1 << 20, "cuda:0")]
)
def test_tokens_are_looked_up_on_the_card_if_the_table_is_tied_or_has_room(tied, spare, device, tmp_path):
    path = write_tiny(tmp_path / "model.gguf", replace(WIDE, tied=tied))
    options = {"context": 256, "batch": 64, "gpu_layers": -1}
    without = seamline.plan(
        path, devices="cuda@1GiB,cpu", override_tensor=[] if tied else ["token_embd=cpu"], **options
    )
    budget = without.trial.used("cuda:0") + without.trial.devices["cuda:0"].reserve + spare
    plan = seamline.plan(path, devices=f"cuda@{budget}B,cpu", **options)
    assert next(n for n in plan.phases["decode"].graph.nodes if isinstance(n.op, TakeRows)).device == device
    assert plan.fits and bool(plan.trial.footprints["cpu"].sizes["weights"]) == (device == "cpu")


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", [WIDE, replace(EXPERTS, layers=1, vocab=3000)], ids=["dense", "experts"])
def test_a_token_takes_one_upload_one_graph_and_under_4_kb_back(shape, cuda, tmp_path, monkeypatch):
    for module in ("passes.memory", "backends.cuda.uploads"):  # so that the page table counts as large
        monkeypatch.setattr(f"seamline.{module}.SMALL_INPUT", 256)
    log, send, fetch = [], Transfers.send, Transfers.fetch
    monkeypatch.setattr(Transfers, "send", lambda *given: log.append("up") or send(*given))
    monkeypatch.setattr(Transfers, "fetch", lambda ring, source: log.append(len(source)) or fetch(ring, source))
    with seamline.load(write_tiny(tmp_path / "model.gguf", replace(shape, context=4096)), devices="cuda:0") as llm:
        llm.generate([1, 2], max_tokens=5, seed=0, ignore_eos=True)
    assert log[-6:] == ["up", 2048] * 3
    assert len(cuda.graphs[-1].launches) <= 3 + (6 if shape is WIDE else 7)  # with the look-up, its row and the head


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=4))
@example([(2, 2), (2, 2), (2, 3), (3, 3), (2, 2)])
def test_each_step_gets_its_own_inputs_whether_or_not_its_sizes_are_those_of_the_last(card, steps):
    m = Maker()
    rows, columns = m.symbol("T", 2), m.symbol("C", 2)
    graph = m.g.finish(x0=m.g.copy(m.floats(rows, 4)), x1=m.g.copy(m.floats(rows, columns)))
    with seamline.compile(graph, devices=card) as program:
        for height, width in steps:
            sent = {"x0": m.rng.random((height, 4), np.float32), "x1": m.rng.random((height, width), np.float32)}
            np.testing.assert_equal(dict(program(**sent)), sent)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        pytest.param({"temperature": 0}, marks=pytest.mark.slow),
        pytest.param({"top_k": 100, "top_p": 1, "min_p": 0, "temperature": 9}, marks=pytest.mark.slow),
        {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 9},
    ],
    ids=str,
)
def test_a_reply_is_what_the_whole_rows_give(keywords, card, tmp_path, monkeypatch):
    def replies():
        with seamline.load(path, devices=card, parallel=2) as llm:
            return [
                each.tokens for each in llm.generate_many([[1], [2]], max_tokens=3, seed=1, ignore_eos=True, **keywords)
            ]

    path = write_tiny(tmp_path / "model.gguf", WIDE)
    selected = replies()
    monkeypatch.setattr("seamline.backends.cuda.candidates._MOST_ROWS", 0)
    assert selected == replies()


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    columns=st.sampled_from([513, 700, 4500]),
    wanted=st.sampled_from([1, 40, 128]),
    padding=st.sampled_from([0, 7, 500]),
    levels=st.sampled_from([1, 500, 10**6]),
    damage=st.sampled_from([0.0, np.nan, np.inf, -np.inf]),
)
@example(columns=2048, wanted=40, padding=7, levels=10**6, damage=-np.inf)
def test_the_best_logits_come_back_exactly_and_so_does_any_that_is_not_finite(
    columns, wanted, padding, levels, damage, card
):
    m, among = Maker(), columns - padding
    graph = m.g.finish(y=m.g.copy(m.floats(m.symbol("T", 2), columns)))
    rows = m.rng.integers(-levels, levels // 2 + 1, (2, columns)).astype(np.float32)
    rows[:, among:], rows[1, -1] = 1e9, rows[1, -1] + damage
    with seamline.compile(graph, devices=card) as program:
        program(x0=rows)
        for count in (1, wanted):  # nothing of the first may stay
            found = program._loaded.runners["run"].output("y", {"T": 2}, Best(count, among))
    floor = np.sort(rows[0, :among])[-min(wanted, among)]
    assert np.array_equal(
        np.where(rows[0] >= floor, rows[0], 0)[:among], np.where(found[0] >= floor, found[0], 0)[:among]
    )
    assert np.isfinite(found[1]).all() == (damage == 0)


@pytest.mark.interpreter
def test_a_table_whose_copy_failed_is_sent_again(cuda, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    m = Maker()
    with seamline.compile(m.g.finish(y=-m.floats(m.symbol("T", 2), 4)), devices="cuda:0") as program:
        card = program.plan.trial.devices["cuda:0"]
        size = card.tables.place(Count(Symbol("N", 9)))
        for send in (lambda: card.tables.place(Count(77)), lambda: card.tables.set_sizes(["N"], {"N": 5})):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(pretend_cuda.PretendHardware, "copy", interrupted)
                send()
            send()
        constant = card.tables.place(Count(77))
        card.synchronize()
        assert (constant.item(), size.item()) == (77, 5)
