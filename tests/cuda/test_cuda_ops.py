import mmap
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda_cases import CASES, check_on, stored_weight
from guarded_interpreter import OutOfBoundsError
from op_cases import FLOAT_TYPES, QUANT_TYPES, Maker, assert_close, check_case

import seamline
from seamline.backends.cuda import weights
from seamline.backends.cuda.hardware import Interpreter
from seamline.formats.codec import decode
from seamline.graph import DTYPES, Symbol


def cases(pattern=""):
    return pytest.mark.parametrize("case", [c for c in CASES if re.search(pattern, c.name)], ids=lambda case: case.name)


@cases()
def test_the_card_matches_the_reference(case, card):
    check_on(card, case)


@pytest.mark.interpreter
@cases("^(linear-(q4_k|f16)-71|norm_linear-f16-q8_0-67|norm_gated_linear-f16-67|linear_add-q5_0-67|linear-beyond.*20)")
def test_sm_75_multiplies_by_its_own_route(case, interpreter, monkeypatch):
    products, multiply = [], Interpreter.multiply
    monkeypatch.setattr(Interpreter, "multiply", lambda *operands: products.append(multiply(*operands)))
    monkeypatch.setattr("seamline.backends.cuda.lowering.matrices._LIBRARY_ROWS", 64)
    monkeypatch.setattr(
        "seamline.backends.cuda.described._answer", seamline.backends.cuda.described._answer.__wrapped__
    )
    check_on("cuda:0/sm75", case)
    assert products


@pytest.mark.parametrize("device", ["sim", "cpu"])
@cases("^(heads|norm_add|linear_activation)")
def test_other_devices_run_or_decline_the_cards_fused_forms(case, device):
    check_case(case if device == "sim" else type(case)(case.name, case.build, case.tolerance), device, 5e-3)


@pytest.mark.parametrize(
    "dtype", [*FLOAT_TYPES, *QUANT_TYPES, "tq2_0", "tq1_0", "iq1_m", "iq2_xs", "iq3_s", "q1_0", "nvfp4", "f8_e4m3"]
)
def test_a_host_weight_streams_through_the_card_in_pieces(dtype, card, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_ROOM", 40_000)
    m = Maker()
    weight = m.weight(70, 256, dtype=dtype) if dtype in FLOAT_TYPES else stored_weight(m, dtype, 70, 256)
    graph = m.g.finish(y=m.g.linear(m.floats(m.symbol("T", 40), 256), weight))
    with seamline.compile(graph, m.weights, devices="reference") as reference:
        wanted = reference(**m.inputs)["y"]
    with seamline.compile(graph, m.weights, devices=card, gpu_layers=0) as program:
        assert program.memory()[card]["weights"] == 0
        assert [row["device"] for row in program.plan.why("") if row["op"] == "linear"] == [card]
        assert_close(program(**m.inputs)["y"], wanted, 3e-3)


@pytest.mark.parametrize("dtype", ["q4_k", "q3_k", "q8_0", "mxfp4", "iq1_s", "nvfp4", "f8_e4m3"])
def test_a_card_gives_a_weight_back_as_the_file_had_it(dtype, card):
    m = Maker()
    weight = stored_weight(m, dtype, 9, 256)
    with seamline.compile(m.g.finish(y=m.g.copy(weight)), m.weights, devices=card) as program:
        ((device, _), tensor), *_ = program._loaded._residence._lasting.items()
        returned = program.plan.trial.devices[device].download_weight(tensor).rows(slice(None))
        assert np.array_equal(returned, m.weights["w0"])
        assert_close(program()["y"], decode(m.weights["w0"], DTYPES[dtype]), 1e-6)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_value_that_is_not_a_number_survives_rounding(tokens, card):
    m = Maker()
    graph = m.g.finish(y=m.g.linear(m.floats(m.symbol("T", tokens), 96), m.weight(5, 96, dtype="q8_0")))
    m.inputs["x0"][0, 40] = np.nan
    with seamline.compile(graph, m.weights, devices=card) as program:
        result = program(**m.inputs)["y"]
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1:]).all()


@pytest.mark.interpreter
def test_a_cache_may_have_more_values_than_32_bits_count(interpreter, monkeypatch):
    def untouched(_, nbytes):
        return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | 0x4000), dtype=torch.uint8)  # no reserve

    monkeypatch.setattr(Interpreter, "zeros", untouched)
    m, last = Maker(), 2**31 // (32 * 8 * 128) + 1
    tokens = m.symbol("T", 1)
    rows, slots, zero = m.floats(tokens, 8, 128), m.ints([32 * last], tokens), m.ints([0], tokens)
    keys, values = (
        m.g.write_rows(m.g.cache(holds, holds, (last + 1, 32, 8, 128), DTYPES["q8_0"]), rows, slots)
        for holds in ("keys", "values")
    )
    attended = m.g.attend(rows, keys, values, (m.ints([[last]], 1, 1), zero, zero), Symbol("S", 32), scale=1.0)
    with seamline.compile(m.g.finish(y=attended), devices="cuda:0") as program:
        assert_close(program(**m.inputs)["y"], m.inputs["x0"], 1e-2)


@pytest.mark.interpreter
def test_a_kernel_that_overflows_shared_memory_gets_fewer_stages():
    def needing(most):
        def kernel(num_stages):
            if num_stages > most:
                raise triton.OutOfResources(2, 1, "shared memory")

        return {(1,): kernel}

    Interpreter().launch(needing(2), (1,), arguments := {"num_stages": 4})
    assert arguments == {"num_stages": 2}
    with pytest.raises(triton.OutOfResources):
        Interpreter().launch(needing(0), (1,), arguments)


@pytest.mark.interpreter
def test_the_guard_notices_a_read_past_the_end(interpreter):
    @triton.jit
    def overrun(x):
        tl.load(x + tl.arange(0, 8))

    overrun[(1,)](x=torch.zeros(16)[:8])
    with pytest.raises(Exception, match="no single argument") as caught:
        overrun[(1,)](x=torch.zeros(16)[:7])
    assert isinstance(caught.value.__cause__, OutOfBoundsError)
