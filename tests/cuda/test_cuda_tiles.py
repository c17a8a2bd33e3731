"""The tiles of real models, each method of a matmul, and the table that chooses."""

from functools import partial

import pytest
from cuda_cases import check_on
from interpreter_tiles import large_tiles, use
from op_cases import INT8, ROUNDED_CACHE, Case, Maker, attention
from real_tiles import asked_of_real_models, by_method, check_tile, different, products
from tiny_models import quick_for

import seamline
from seamline.backends.cuda.hardware import Hardware
from seamline.backends.cuda.lowering import call_of, tuning
from seamline.formats.quants import BLOCK_FORMATS


def test_real_models_get_the_tiles_that_these_tests_are_for():
    asked = [*asked_of_real_models(89), *asked_of_real_models(90)]
    matmuls = [each.usual for each in asked if each.kind == "matmul"]
    assert {8, 16} <= {each.usual["rows"] for each in asked if each.kind == "matvec"}
    assert (128, 128, 64) in {(each["tokens"], each["rows"], each["depth"]) for each in matmuls}
    assert {"unpack", "pipelined", "int8"} == {each["method"] for each in matmuls}
    assert any(each["parts"] > 1 for each in matmuls)
    heads_of_128 = [each for each in asked if each.kind == "attention" and each.shape["size"] == 128]
    assert {each.usual["programs"] > 0 for each in heads_of_128} == {True, False}


@pytest.mark.parametrize("kind", quick_for(["matvec", "matmul", "attention"], "matvec", "attention"))
def test_each_tile_of_a_real_model_gives_the_references_values(kind, card):
    for question in different(each for capability in (89, 90) for each in asked_of_real_models(capability)):
        if question.kind == kind:
            check_tile(question)


def test_the_tile_of_a_long_prompt_gives_the_references_values(card):
    sizes = {"tokens": 128, "rows": 128, "depth": 64}
    check_tile(next(each for each in asked_of_real_models(90) if sizes.items() <= each.usual.items()))


@pytest.mark.parametrize(
    "dtype", quick_for([*map(str, BLOCK_FORMATS), "iq2_xs"], "q4_k", "q6_k", "q2_k", "q4_0", "q8_0")
)
@pytest.mark.parametrize("method", ["pipelined", "int8"])
def test_each_method_multiplies_each_type(method, dtype, card):
    check_tile(by_method(method, dtype))


@pytest.mark.parametrize("method", ["unpack", "pipelined", "int8", "library"])
@pytest.mark.parametrize(("types", "gated"), [("q4_k+q5_1", True), ("q4_k+q8_0+q6_k", False)])
def test_each_method_takes_gates_neighbours_and_parts(method, types, gated, card):
    check_tile(by_method(method, types, gated, parts=4))


@pytest.mark.parametrize(("types", "gated"), [("q4_k+q5_1", True), ("q4_k+q8_0+q6_k", False)])
def test_a_program_of_a_matvec_takes_several_tiles_in_turn(types, gated, card, monkeypatch):
    use(monkeypatch, lambda asked: {"rows": 4, "turns": 3} if asked.kind == "matvec" else large_tiles(asked))
    build = partial(products, types=types.split("+"), gated=gated, tokens=2, rows=18, columns=512)
    check_on(card, Case("linear", build, 2 * INT8))


@pytest.mark.parametrize("lengths", [(40,), (70,), (300,), (20, 70)], ids=["one part", "three", "all", "unlike"])
def test_attention_takes_as_many_parts_as_it_fills_and_a_gate_follows_them_all(lengths, card, monkeypatch):
    def gated(m):
        heads = attention(m, new=(1,) * len(lengths), lengths=lengths, heads=(2, 1), size=32)
        return heads * m.g.sigmoid(heads)

    tile = {"cells": 32, "programs": 8, "alone": 40}
    use(monkeypatch, lambda asked: {"attention": tile, "rows": {"rows": 1}}.get(asked.kind) or large_tiles(asked))
    launched, launch = [], Hardware.launch
    monkeypatch.setattr(Hardware, "launch", lambda *given: launched.append(given[-1]) or launch(*given))
    check_on(card, Case("attention", gated, ROUNDED_CACHE, "attention"))
    assert launched[-1]["A"].parts == 8 and launched[-1]["FOLLOWERS"][0].rows > 1


@pytest.mark.parametrize("count", [1, 16, 17])
def test_a_weighted_sum_of_few_rows_or_of_many(count, card):
    def sums(m):
        tokens = m.symbol("T", 2)
        weights, rows = m.g.split(m.floats(tokens, 1, 2 * count), count, count)[1], m.floats(tokens, count, 40)
        return m.g.matmul(weights, rows), m.g.matmul(weights, m.floats(count, 24))

    check_on(card, Case("sums", sums))


def test_the_table_chooses_by_card_and_shape(monkeypatch):
    def method(capability, rows):
        m = Maker()
        graph = m.g.finish(y=m.g.linear(m.floats(m.symbol("T", 64), 256), m.weight(rows, 256, dtype="q8_0")))
        call = call_of(graph.outputs["y"])
        traits = seamline.backends.cuda.lowering.Traits(capability)
        return traits.work([(call, 0)], 64)[-1].arguments["T"].method

    key = "matmul types=q8_0 rows=96 columns=256 tokens=64 gated=False int8=True stacked=False dot=f16"
    monkeypatch.setattr(tuning, "TUNED", {90: {key: {"method": "int8"}}})
    assert (method(90, 96), method(90, 64), method(80, 96)) == ("int8", "pipelined", "pipelined")
