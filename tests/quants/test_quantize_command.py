"""`seamline quantize`"""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGUFReader, GGUFValueType, GGUFWriter, LlamaFileType
from model_edits import keys_of, written
from quant_support import tensors_of
from safetensors.numpy import load_file, save_file
from tiny_gguf import LLAMA, relative_error, write_tiny
from tiny_models import KL_LIMIT, TOKENS, checkpoint, expected_logits, worst_kl

import seamline
from seamline.backends import host_memory
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.cli.main import execute
from seamline.engine.weights import conversion
from seamline.formats import open_model
from seamline.options import QUANTIZATIONS

PROSE = Path(llama_cpp.__file__).with_name("prose.txt")


def logits_of(model, **options):
    with seamline.load(model, **{"devices": "cpu", "context": 96, **options}) as llm:
        return llm.logits(TOKENS)


@pytest.fixture
def tiny(tmp_path):
    return write_tiny(tmp_path / "tiny.gguf", replace(LLAMA, layers=2, width=256, ffn=96, head_size=64, vocab=384))


@pytest.mark.parametrize("label", QUANTIZATIONS)
def test_the_file_gives_the_logits_of_quantizing_at_load(tiny, label, tmp_path):
    assert np.array_equal(logits_of(written(tiny, tmp_path, label)), logits_of(tiny, quantize=label))


@pytest.mark.parametrize(("name", "tolerance"), [("qwen3", 0), ("llama", 1e-3)])
def test_so_does_a_checkpoints_file_but_for_the_order_of_rope(name, tolerance, tmp_path):
    folder = checkpoint(name, hidden_size=256, dtype="bfloat16")
    from_file = logits_of(written(folder, tmp_path, "q4_k_m"), precision="high")
    assert relative_error(from_file, logits_of(folder, quantize="q4_k_m", precision="high")) <= tolerance


@pytest.mark.parametrize("changes", [{"attention_bias": True}, {"head_dim": 96}], ids=["biases", "pieces cut heads"])
def test_rows_are_reordered_for_rope(changes, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_UPLOAD_VALUES", 1)
    folder = checkpoint("llama", **changes)
    assert (
        worst_kl(expected_logits(folder), logits_of(written(folder, tmp_path, "f32"), devices="reference")) < KL_LIMIT
    )


@pytest.mark.parametrize(
    ("label", "file_type"), [("F16", "MOSTLY_F16"), ("bf16", "MOSTLY_BF16"), ("q4k", "MOSTLY_Q4_K_S")]
)
def test_the_file_says_what_it_holds(tiny, label, file_type, tmp_path):
    path = written(tiny, tmp_path, label)
    assert keys_of(path)["general.file_type"][1] == LlamaFileType[file_type]
    tensors = tensors_of(path)
    assert tensors["blk.0.attn_q.weight"].tensor_type.name == file_type.removeprefix("MOSTLY_").removesuffix("_S")
    assert tensors["blk.0.attn_norm.weight"].tensor_type.name == "F32"


def test_shards_become_one_file_with_every_key_as_it_was(tiny, tmp_path):
    writer = GGUFWriter(tmp_path / "shards.gguf", "llama", split_max_tensors=8)
    for key, (types, value) in keys_of(tiny).items():
        if not key.startswith("general."):
            writer.add_key_value(key, value, types[0])
    writer.add_int8("own.small", -3)
    writer.add_float64("own.precise", 0.1)
    writer.add_key_value("own.counts", [1, 2**40], GGUFValueType.ARRAY, GGUFValueType.UINT64)
    writer.add_key_value("own.half_a_character", b"\xe2\x82", GGUFValueType.STRING)
    for name, tensor in tensors_of(tiny).items():
        writer.add_tensor(name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, *_, last = sorted(tmp_path.glob("shards-*"))
    path = written(last, tmp_path, "f32")

    def stored(file):
        fields = GGUFReader(file).fields.values()
        return {f.name: b"".join(map(bytes, f.parts)) for f in fields if not f.name.startswith("GGUF.")}

    before, after = stored(first), stored(path)
    assert before.keys() - after.keys() == {"split.no", "split.count", "split.tensors.count"}
    assert all(after[key] == value for key, value in before.items() if key in after)
    assert np.array_equal(logits_of(path), logits_of(tiny))


def edited_copy(name, folder, **files):
    copy = shutil.copytree(checkpoint("llama"), folder / name)
    for file, content in files.items():
        (copy / f"{file}.json").write_text(json.dumps(content), "utf-8")
    return copy


def test_recommended_sampling_is_carried(tmp_path):
    folder = edited_copy("model", tmp_path, generation_config={"temperature": 1, "top_k": 20})
    keys = keys_of(written(folder, tmp_path, "f16"))
    assert keys["general.sampling.temp"] == ([GGUFValueType.FLOAT32], 1)
    assert keys["general.sampling.top_k"] == ([GGUFValueType.INT32], 20)


def test_the_folders_name_does_not_change_the_tokens(tmp_path):
    folder, text = edited_copy("like-phi-3", tmp_path), "<|end|>\n the"
    wanted = seamline.load_tokenizer(folder).encode(text, special=True)
    assert seamline.load_tokenizer(written(folder, tmp_path, "f16")).encode(text, special=True) == wanted


@pytest.mark.programs
def test_phi_3s_markers_swallow_white_space_in_llama_cpp_too(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    model = tokenizers.models.BPE(
        {piece: token for token, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True
    )
    tokenizer, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([*pieces[:3], "<|endoftext|>", tokenizers.AddedToken("<|end|>", rstrip=True)])
    folder = edited_copy("fine-tuned", tmp_path, tokenizer=json.loads(tokenizer.to_str()))
    (tmp_path / "text").write_text(text := "a<|end|>\n a", "utf-8")
    path, wanted = written(folder, tmp_path, "f16"), tokenizer.encode(text).ids
    assert llama_cpp_logits.tokenize(path, tmp_path / "text") == wanted
    assert seamline.load_tokenizer(path).encode(text, special=True) == wanted


def test_a_stray_tensor_is_left_out_with_a_warning(tmp_path, capsys):
    folder = edited_copy("model", tmp_path)
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {"value_head.weight": np.ones((1, 64), np.float32)}, weights)
    assert "value_head.weight" not in tensors_of(written(folder, tmp_path, "f16"))
    assert "value_head.weight" in capsys.readouterr().err


def test_quantizing_twice_warns(tiny, tmp_path, capsys):
    once = written(tiny, tmp_path, "q8_0")
    written(once, tmp_path, "f16")
    assert "quantized already" not in capsys.readouterr().err
    assert relative_error(logits_of(written(once, tmp_path, "q6_k")), logits_of(tiny)) < 0.1
    assert "quantized already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("out", "label", "message"),
    [
        ("out.gguf", "q3_k", "must be one of"),
        ("tiny.gguf", "q8_0", "the model itself"),
        ("absent/out.gguf", "q8_0", "Create the folder"),
        (".", "q8_0", "a folder"),
    ],
)
def test_bad_arguments_write_nothing(tiny, out, label, message, tmp_path, capsys):
    before = tiny.read_bytes()
    assert execute(["quantize", str(tiny), str(tmp_path / out), label]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tiny]
    assert tiny.read_bytes() == before


@pytest.mark.parametrize(("value", "label"), [(np.nan, "q4_k"), (np.nan, "f32"), (1e5, "f16")])
def test_weights_that_the_type_cannot_hold_are_refused(tiny, value, label, tmp_path, capsys):
    data = {tensor.name: tensor.data for tensor in GGUFReader(tiny, "r+").tensors}["blk.1.ffn_up.weight"]
    data[3, 5] = value
    data.flush()
    assert execute(["quantize", str(tiny), str(tmp_path / "out.gguf"), label]) == 1
    assert "blk.1.ffn_up.weight" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tiny]


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1)])
def test_a_write_that_is_cut_short_keeps_the_old_file(tiny, fault, status, tmp_path, monkeypatch):
    def write_a_little(file, *_):
        file.write(b"GGUF")
        raise fault

    out = tmp_path / "out.gguf"
    out.write_bytes(b"old")
    monkeypatch.setattr(conversion, "write_gguf", write_a_little)
    assert execute(["quantize", str(tiny), str(out), "q8_0"]) == status
    assert sorted(tmp_path.iterdir()) == [out, tiny]
    assert out.read_bytes() == b"old"


def test_the_file_has_ordinary_permissions(tiny, tmp_path):
    (tmp_path / "ordinary").touch()
    assert written(tiny, tmp_path, "q8_0").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.programs
@pytest.mark.slow
def test_llama_cpp_runs_smollm2_as_well_as_its_own_quantization(tmp_path):
    ours, theirs = written(llama_cpp.SMOLLM2, tmp_path, "q4_k_m"), llama_cpp.smollm2_gguf("Q4_K_M")
    ids = llama_cpp_logits.tokenize(theirs, PROSE)
    assert llama_cpp_logits.tokenize(ours, PROSE) == ids
    our_file, their_file = open_model(ours), open_model(theirs)
    assert our_file.metadata["tokenizer.chat_template"] == their_file.metadata["tokenizer.chat_template"]
    assert {k: t.type for k, t in our_file.tensors.items()} == {k: t.type for k, t in their_file.tensors.items()}
    files = (llama_cpp.smollm2_gguf("F16"), ours, theirs)
    exact, *quantized = (torch.tensor(llama_cpp_logits.logits(file, ids[:400])).log_softmax(-1) for file in files)
    our_divergence, their_divergence = (float((exact.exp() * (exact - each)).sum(-1).mean()) for each in quantized)
    assert our_divergence < 1.1 * their_divergence
