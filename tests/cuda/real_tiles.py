"""Small cases that run with the tiles which lowering gives to real models, and with each method of a matmul."""

import os
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
from cuda_cases import check_on, stored_weight
from interpreter_tiles import large_tiles, use
from op_cases import FLOAT_TYPES, INT8, ROUNDED_CACHE, Case, attention

import seamline
from seamline.backends.cuda.lowering import Traits, call_of
from seamline.backends.cuda.lowering.tuning import Question
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.graph.splits import needs_kernel

MODELS = (("llama-3.1-8b", "Q4_K_M"), ("llama-3.1-8b", "Q8_0"), ("llama-3.1-8b", "BF16"), ("gpt-oss-20b-8l", "MXFP4"))


@cache
def asked_of_real_models(capability):
    asked = []
    traits = Traits(capability, lambda question: asked.append(question) or {})
    for model, mix in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write_shape(replace(SHAPES[model], layers=2), mix, path := Path(folder, "model.gguf"))
            graph = seamline.plan(path, devices=f"cuda@80GiB/sm{capability}", context=4096).phases["prefill"].graph
        for bucket in (1, 8, 32, 512):
            traits.work([(call_of(node), 0) for node in graph.nodes if needs_kernel(node)], bucket)
    return different(each for each in asked if each.kind in ("matvec", "matmul", "attention"))


def different(questions):
    """One for each answer. Stages change nothing in the interpreter."""

    def answer(question):
        traits = (question.shape.get(name) for name in ("gated", "size", "apart"))
        usual = [value for name, value in question.usual.items() if name != "stages"]
        return question.kind, question.shape.get("types", "").rpartition("+")[2], *traits, *usual

    return list({answer(each): each for each in questions}.values())


def products(m, types, gated, tokens, rows, columns):
    """With a norm before them, and a last tile that is not full."""
    x = m.g.rms_norm(m.floats(m.symbol("T", tokens), columns), m.weight(columns, values=[0.02] * columns), 1e-5)
    weights = (
        m.weight(rows, columns, dtype=t) if t in FLOAT_TYPES else stored_weight(m, t, rows, columns) for t in types
    )
    results = [m.g.linear(x, weight) for weight in weights]
    return m.g.activation(results[0], "silu") * results[1] if gated else results


def case_for(question):
    shape, usual = question.shape, question.usual
    if question.kind == "attention":
        tokens = min(shape["tokens"], 40)
        sizes = {"new": (tokens,), "lengths": (150,), "heads": (shape["group"], 1), "size": shape["size"]}
        return Case("attention", partial(attention, **sizes), ROUNDED_CACHE, "attention")
    tokens, columns = (
        (1, min(shape["columns"], 4608))
        if question.kind == "matvec"
        else (usual["tokens"] - 3, 256 * -(-usual["parts"] // 2))
    )
    sizes = {"tokens": tokens, "rows": usual["rows"] + 3, "columns": columns}
    tolerance = 2 * INT8 if question.kind == "matvec" or usual["method"] == "int8" else 0
    return Case("linear", partial(products, types=shape["types"].split("+"), gated=shape["gated"], **sizes), tolerance)


def by_method(method, types, gated=False, parts=1):
    usual = {"method": method, "tokens": 16, "rows": 32, "depth": 128, "parts": parts, "warps": 1, "stages": 2}
    return Question(89, "matmul", {"types": types, "gated": gated}, usual)


def check_tile(question):
    """Its usual answer is given for a smaller case."""
    given = []

    def tuning(asked):
        given.append(asked.kind)
        if asked.kind == "repack":  # the PTX runs the real one
            return large_tiles(asked) if os.environ.get("TRITON_INTERPRET") else {}
        fewer_parts = (
            {"programs": min(question.usual["programs"], 16)} if asked.kind == question.kind == "attention" else {}
        )
        return {**question.usual, **fewer_parts} if asked.kind == question.kind else {}

    with pytest.MonkeyPatch.context() as patch:
        use(patch, tuning)
        try:
            check_on("cuda:0", case_for(question))
        except Exception as error:
            error.add_note(f"{question.key}: {question.usual}")
            raise
    assert question.kind in given
