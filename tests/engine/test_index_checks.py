"""Indices and sizes that reach a kernel from an architecture or a file, and not from the caller."""

from dataclasses import replace

import pytest
from op_cases import Maker, attention
from tiny_gguf import LLAMA, write_tiny

import seamline
from seamline.graph import I32, Builder, Symbol
from seamline.models.common.registry import withdraw


def test_a_router_with_more_rows_than_there_are_experts_is_refused():
    g = Builder()
    x = g.input("x", [Symbol("T", 4), 8])
    chosen, _ = g.route(g.linear(x, g.weight("router", [6, 8])), 2)
    with pytest.raises(seamline.GraphError, match="chooses among 6, but expert_linear has only 5"):
        g.expert_linear(x, g.weight("experts", [5, 8, 8]), g.copy(chosen))


def test_indices_that_are_looked_up_are_checked():
    g = Builder()
    chosen = g.take_rows(g.input("ids", [3], I32), g.input("rows", [2], I32))
    with seamline.compile(g.finish(y=g.take_rows(g.input("x", [4, 1]), chosen)), devices="cpu") as program:
        x = [[10], [11], [12], [13]]
        assert program(x=x, ids=[3, 9, 1], rows=[2, 0])["y"].tolist() == [[11], [13]]
        with pytest.raises(seamline.OptionError, match=r"holds 3 to 9, but .* takes 0 to 3"):
            program(x=x, ids=[3, 9, 1], rows=[1, 0])


@pytest.fixture
def own_model(tmp_path):
    """Loads a file with an architecture that sums the embedding and what `extra` gives."""

    def load(extra, **options):
        @seamline.architecture("own")
        def build(g, p, w, step):
            x = g.take_rows(w["token_embd"], step.tokens) + extra(g, w, step)
            return g.linear(g.take_rows(x, step.output_rows), w["output"])

        return seamline.load(write_tiny(tmp_path / "m.gguf", replace(LLAMA, architecture="own")), **options)

    yield load
    withdraw(__name__)


@pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
def test_tokens_and_positions_are_held_to_a_table_that_they_reach_through_a_copy(own_model):
    def rows_of_a_small_table(name):
        return lambda g, w, step: g.take_rows(next(iter(w.blocks()))["attn_k"], g.copy(getattr(step, name)))

    with own_model(rows_of_a_small_table("tokens")) as llm, pytest.raises(seamline.OptionError, match="0 to 63"):
        llm.logits([64])
    withdraw(__name__)
    with pytest.raises(seamline.OptionError, match="only 64 positions"):
        own_model(rows_of_a_small_table("positions"), context=65)


def test_indices_from_a_files_tensor_are_refused(own_model):
    def stored_row(g, w, step):
        return g.reshape(g.take_rows(w["token_embd"], g.weight("ids", [1], I32)), 64)

    with pytest.raises(seamline.UnsupportedError, match="indices from the tensor ids"):
        own_model(stored_row)


@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("heads", "size"), [((1, 1), 768), ((32, 1), 768)])
def test_heads_too_large_for_the_stack_are_unfused_whatever_the_threads_and_tokens(heads, size, tokens, threads):
    maker = Maker()
    graph = maker.g.finish(y=attention(maker, new=(tokens,), lengths=(9,), heads=heads, size=size))
    with pytest.raises(seamline.UnsupportedError, match="too large for a tile"):
        seamline.compile(graph, devices="cpu", threads=threads, strict=True)
