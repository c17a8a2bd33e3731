"""The types that the gguf package lacks, against llama.cpp's own library and programs."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
from model_edits import exact_logits, logits_of, written
from tiny_gguf import LLAMA, relative_error, some_tokens, write_tiny

from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.benchmarks.shapes import write_shape
from seamline.formats import open_model
from seamline.formats.codec import decode, encode
from seamline.formats.gguf_header import TENSOR_TYPES
from seamline.formats.gguf_writer import file_type
from seamline.graph.dtypes import DTYPES, F8_E4M3

pytestmark = pytest.mark.programs
NEWEST = ["q1_0", "q2_0", "nvfp4", "f8_e4m3"]
WIDE = replace(LLAMA, layers=2, width=256, ffn=256, head_size=64)
TOKENS = some_tokens(20)


def converted_by_ggml(function, source, result, count):
    (library,) = (each for each in llama_cpp.build().glob("libggml-base.*") if len(each.suffixes) == 1)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, result))
    getattr(ctypes.CDLL(str(library)), function)(*pointers, ctypes.c_int64(count))
    return result


def numbers_in(header, prefix):
    lines = re.findall(rf"^\s*{prefix}(\w+)\s*= (\d+),", (llama_cpp.source() / header).read_text("utf-8"), re.MULTILINE)
    return {name.lower(): int(number) for name, number in lines}


def test_every_type_of_ggml_has_its_number():
    theirs = numbers_in("ggml/include/ggml.h", "GGML_TYPE_")
    for name in ("count", "q8_1", "q8_k"):  # the last two are for activations
        del theirs[name]
    assert {dtype.name: number for number, dtype in TENSOR_TYPES.items()} == theirs
    labels = numbers_in("include/llama.h", "LLAMA_FTYPE_MOSTLY_")
    assert [file_type(name) for name in NEWEST] == [labels[name] for name in NEWEST]


@pytest.mark.parametrize("name", NEWEST)
def test_any_bytes_decode_as_in_ggml(name):
    count = 1 << 16
    stored = np.random.default_rng(0).integers(0, 256, (1, DTYPES[name].nbytes(count)), np.uint8)
    wanted = converted_by_ggml(f"dequantize_row_{name}", stored, np.empty((1, count), np.float32), count)
    np.testing.assert_array_equal(decode(stored, DTYPES[name]), wanted)


def test_floats_round_to_fp8_as_in_ggml():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    wanted = converted_by_ggml("quantize_row_f8_e4m3_ref", values, np.empty(len(values), np.uint8), len(values))
    np.testing.assert_array_equal(encode(values, F8_E4M3), wanted)


@pytest.mark.parametrize("name", ["q1_0", "q2_0"])
def test_quantize_writes_what_llama_quantize_does(name, tmp_path):
    source = write_tiny(tmp_path / "f32.gguf", WIDE)
    ours = open_model(written(source, tmp_path, name))
    theirs = open_model(llama_cpp.quantize(source, tmp_path / "theirs.gguf", name))
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    assert {key: each.type for key, each in ours.tensors.items()} == {k: x.type for k, x in theirs.tensors.items()}
    for key in (key for key in theirs.tensors if key.startswith("blk.")):
        np.testing.assert_array_equal(ours.tensors[key].data(), theirs.tensors[key].data())


@pytest.mark.filterwarnings("ignore:.*quantized already")
@pytest.mark.parametrize("name", NEWEST)
def test_a_file_gives_llama_cpps_logits_and_can_be_converted(name, tmp_path):
    write_shape(WIDE, name.upper(), path := tmp_path / "model.gguf", fill=True)
    ours = logits_of(path, TOKENS, strict=True, precision="high")
    assert relative_error(llama_cpp_logits.logits(path, TOKENS), ours) < 0.03  # it rounds activations to 8 bits
    plain = written(path, tmp_path)
    assert relative_error(exact_logits(plain, TOKENS), ours) < 2e-3
    assert relative_error(llama_cpp_logits.logits(plain, TOKENS), ours) < 5e-3
