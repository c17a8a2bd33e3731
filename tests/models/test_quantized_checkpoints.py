"""MXFP4, NVFP4 and FP8 checkpoints, against transformers on the same weights decoded in float64."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from model_edits import exact_logits, logits_of, written
from safetensors.torch import load_file, save_file
from tiny_models import KL_LIMIT, TOKENS, checkpoint, expected_logits, gguf_of, worst_kl
from transformers.core_model_loading import Inkling2LoopDequantizeExperts
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import seamline
from seamline.benchmarks import llama_cpp_logits
from seamline.cli.main import execute
from seamline.engine.loading import describe
from seamline.engine.weights.weight_data import with_scales_folded
from seamline.formats import open_model
from seamline.formats.codec import decode
from seamline.formats.packed_floats import byte_values
from seamline.options import Options

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")

BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 32]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
FP8_FORMS = {  # the config, the rows and columns that share a scale, and the scale's name
    "blocks": (BLOCKS, (48, 32), "_scale_inv"),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, None, "_scale_inv"),
    "channel": ({"quant_method": "fbgemm_fp8"}, (1, 4096), "_scale"),
    "compressed": (
        COMPRESSED | {"config_groups": {"a": {"weights": {"block_structure": [16, 48]}}}},
        (16, 48),
        "_scale",
    ),
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
PACKED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {}}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
SCALE = "model.layers.0.mlp.up_proj.weight_scale_inv"
CODES = "model.layers.0.mlp.experts.down_proj_blocks"


def saved(source, folder, tensors, scheme=None):
    shutil.copytree(source, folder)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": scheme} if scheme else {})))
    return folder


def in_fp8(source, form, dtype=torch.float8_e4m3fn, scale_type=torch.float32):
    """The stored tensors, and the plain ones that they stand for."""
    _, tile, ending = FP8_FORMS[form]
    plain = load_file(source / "model.safetensors")
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name, weight in [(name, each) for name, each in plain.items() if "_proj" in name and each.ndim > 1]:
        *stack, height, width = weight.shape
        rows, columns = tile or (height, width)
        grid = (*stack, -(-height // rows), -(-width // columns))
        scales = (0.003 + 0.02 * torch.rand(grid, generator=generator)).to(scale_type)
        spread = scales.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
        stored[name] = (weight / spread).to(dtype)
        stored[name + ending] = scales if tile or stack else scales.reshape(())
        stored[name.removesuffix(".weight") + ".activation_scale"] = torch.ones(())
        plain[name] = (stored[name].double() * spread).float()
    return stored, plain


def in_mxfp4(source):
    plain = load_file(source / "model.safetensors")
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj") and "experts" in name]:
        experts, width, height = stored.pop(name).shape
        codes = torch.randint(256, (experts, height, width // 32, 16), generator=generator, dtype=torch.uint8)
        exponents = torch.randint(120, 124, codes.shape[:-1], generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
        plain[name] = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
    return stored, plain


def in_nvfp4(source, folder, scheme, edit=lambda stored: None):
    """The checkpoint, and the plain one that it stands for. Matrices too narrow for a block stay floats."""
    plain = load_file(source / "model.safetensors")
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name, each in plain.items() if "_proj" in name and each.shape[-1] % 64 == 0]:
        (height, width), stem = stored.pop(name).shape, name.removesuffix("weight")
        codes = torch.randint(16, (height, width), generator=generator, dtype=torch.uint8)
        groups = (100 + 348 * torch.rand(height, width // 16, generator=generator)).to(torch.float8_e4m3fn)
        whole = (0.5 + torch.rand((), generator=generator)) / 900 / width**0.5
        plain[name] = (E2M1[codes.long()] * groups.double().repeat_interleave(16, -1) * whole).float()
        own = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": groups}
        if scheme == PACKED:
            own["weight_packed"] = own.pop("weight")
            own |= {"weight_global_scale": 1 / whole[None], "input_global_scale": torch.tensor([3.0])}
        else:
            own |= {"weight_scale_2": whole, "input_scale": torch.tensor(3.0)}
        stored |= {stem + key: each for key, each in own.items()}
    edit(stored)
    return saved(source, folder / "a", stored, scheme), saved(source, folder / "b", plain)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """The checkpoint, and its logits."""
    source, folder = checkpoint("gpt-oss"), tmp_path_factory.mktemp("mxfp4")
    stored, plain = in_mxfp4(source)
    return saved(source, folder / "a", stored, {"quant_method": "mxfp4"}), expected_logits(
        saved(source, folder / "b", plain)
    )


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e8m0fnu"])
def test_each_byte_has_torchs_value(name):
    wanted = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}")).float().numpy()
    np.testing.assert_array_equal(byte_values(f"f8_{name[:4]}"), wanted)


@pytest.mark.parametrize(
    ("model", "form", "types"),
    [
        *(("qwen3", form, {}) for form in FP8_FORMS),
        ("qwen3", "blocks", {"dtype": torch.float8_e5m2, "scale_type": torch.float8_e8m0fnu}),
        ("mistral3", "tensor", {"scale_type": torch.bfloat16}),
        ("qwen3moe", "blocks", {}),
        ("qwen3moe", "tensor", {}),
        ("stacked", "blocks", {}),
        ("stacked", "tensor", {}),
    ],
)
def test_fp8(model, form, types, tmp_path):
    source = checkpoint("qwen3moe", fresh=True) if model == "stacked" else checkpoint(model)
    stored, plain = in_fp8(source, form, **types)
    folders = saved(source, tmp_path / "a", stored, FP8_FORMS[form][0]), saved(source, tmp_path / "b", plain)
    assert worst_kl(expected_logits(folders[1]), logits_of(folders[0], strict=True)) < KL_LIMIT
    ours, wanted = (describe(folder, Options(), download=False).weights for folder in folders)
    assert ours["blk.0.attn_q.weight"].type.dtype.name == ("f8_e4m3" if form == "tensor" else "f16")
    ours = with_scales_folded(ours)
    assert ours.keys() == wanted.keys()
    for name, weight in ours.items():
        values = (decode(each.rows(slice(None)), each.type.dtype) for each in (weight, wanted[name]))
        np.testing.assert_allclose(*values, rtol=2**-11, atol=2**-25)


def test_a_table_that_stays_in_its_file_keeps_its_scale_when_the_rest_is_converted(tmp_path):
    source, name = checkpoint("gemma4"), "model.embed_tokens_per_layer.weight"
    tensors = load_file(source / "model.safetensors")
    scale = tensors[name].abs().max() / 448
    rounded = (tensors[name] / scale).to(torch.float8_e4m3fn)
    stored = tensors | {name: rounded, f"{name}_scale": scale.reshape(1)}
    folder = saved(source, tmp_path / "fp8", stored, {"quant_method": "fp8"})
    plain = saved(source, tmp_path / "plain", tensors | {name: rounded.float() * scale})
    assert worst_kl(exact_logits(plain, quantize="q8_0"), exact_logits(folder, quantize="q8_0")) < KL_LIMIT


def test_a_models_own_scale_for_each_expert_joins_that_of_fp8(tmp_path):
    stored, plain = in_fp8(source := checkpoint("gemma4moe"), "tensor")
    folder = saved(source, tmp_path / "a", stored, FP8_FORMS["tensor"][0])
    wanted = expected_logits(saved(source, tmp_path / "b", plain))
    assert worst_kl(wanted, exact_logits(folder)) < KL_LIMIT
    assert worst_kl(wanted, exact_logits(written(folder, tmp_path))) < KL_LIMIT


@pytest.mark.parametrize(("model", "scheme"), [("qwen3moe", MODELOPT), ("llama", PACKED), ("qwen35", MODELOPT)])
def test_nvfp4_stays_nvfp4(model, scheme, tmp_path):
    changes = {"linear_value_head_dim": 64, "mtp_num_hidden_layers": 0} if model == "qwen35" else {}
    folder, plain = in_nvfp4(checkpoint(model, **changes), tmp_path, scheme)
    weights = describe(folder, Options(), download=False).weights
    matrix = "blk.0.ssm_out.weight" if changes else "blk.0.attn_q.weight"  # the first has its columns reordered
    assert weights[matrix].type.dtype.name == "nvfp4"
    assert worst_kl(expected_logits(plain), logits_of(folder, strict=True, precision="high")) < KL_LIMIT
    file = written(folder, tmp_path)
    assert not any(name.endswith("scale") for name in open_model(file).tensors)
    np.testing.assert_allclose(exact_logits(file), expected_logits(plain), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight_scale_2", torch.ones(2), r"needs .*weight_scale_2, a single float"),
        ("weight_scale", torch.ones(96, 4), r"needs .*weight_scale, with an E4M3 for each 16"),
        ("weight", torch.ones(96, 24, dtype=torch.uint8), r"a multiple of 64 long"),
        ("pre_quant_scale", torch.ones(64), r"scales beside its weights.*pre_quant_scale"),
    ],
)
def test_nvfp4_that_cannot_be_applied_is_refused(name, tensor, message, tmp_path):
    added = {f"model.layers.0.mlp.up_proj.{name}": tensor}
    folder, _ = in_nvfp4(checkpoint("qwen3"), tmp_path, MODELOPT, lambda stored: stored.update(added))
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.plan(folder)


@pytest.mark.programs
@pytest.mark.parametrize("kind", ["nvfp4", "f8_e4m3"])
def test_the_converters_file_with_scales_gives_llama_cpps_logits(kind, tmp_path):
    source = checkpoint("qwen3moe", moe_intermediate_size=64, dtype="bfloat16")
    if kind == "nvfp4":
        folder, plain = in_nvfp4(source, tmp_path, MODELOPT)
    else:
        stored, values = in_fp8(source, "tensor")
        folder = saved(source, tmp_path / "a", stored, FP8_FORMS["tensor"][0])
        plain = saved(source, tmp_path / "b", values)
    file = gguf_of(folder, "auto")  # any other output type would widen FP8
    tensors = open_model(file).tensors
    assert tensors["blk.0.ffn_down_exps.weight"].type.dtype.name == kind
    assert {"blk.0.ffn_down_exps.scale", "blk.0.attn_q.scale"} <= tensors.keys()
    assert kind != "nvfp4" or "blk.0.attn_q.input_scale" in tensors
    ours = logits_of(file, strict=True, precision="high")
    assert worst_kl(expected_logits(plain), ours) < KL_LIMIT
    # For NVFP4 llama.cpp rounds activations to 8 bits, as the default precision does, which may change an expert.
    theirs, rounded = (np.median(np.abs(x - ours)) for x in (llama_cpp_logits.logits(file, TOKENS), logits_of(file)))
    assert theirs < 1.5 * rounded + 0.005 * np.median(np.abs(ours))


def with_packed_experts(folder, scheme=None, edit=lambda stored: None):
    """As Inkling-2 is published. The stacks of gate and up are NVFP4 unless there is a scheme, and the others MXFP8."""
    source = checkpoint("inkling2_loop")
    plain = load_file(source / "model.safetensors")
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name, weight in [(name, each) for name, each in plain.items() if name.endswith(("w13_weight", "w2_weight"))]:
        experts, height, width = weight.shape
        if "w13" in name and not scheme:
            codes = torch.randint(16, weight.shape, generator=generator, dtype=torch.uint8)
            groups = (100 + 348 * torch.rand(experts, height, width // 16, generator=generator)).to(torch.float8_e4m3fn)
            largest, denominator = 0.2 + 0.3 * torch.rand(experts, generator=generator), torch.tensor([2688.0])
            own = {"": codes[..., ::2] | codes[..., 1::2] << 4, "_scale": groups, "_amax": largest}
            own["_outer_scale_denominator"] = denominator
        else:
            exponents = torch.randint(119, 124, (experts, height, width // 32), generator=generator, dtype=torch.uint8)
            codes = weight / (2.0 ** (exponents - 127.0)).repeat_interleave(32, -1)
            own = {"": codes.to(torch.float8_e4m3fn), "_scale": exponents}
        stored |= {name + ending: each for ending, each in own.items()}
        float32 = SimpleNamespace(get_parameter=lambda _, weight=weight: weight)
        endings = ["", "_scale", "_amax", "_outer_scale_denominator"]
        plain |= Inkling2LoopDequantizeExperts().convert(own, endings, [name], float32)
    edit(stored)
    return saved(source, folder / "a", stored, scheme), saved(source, folder / "b", plain)


@pytest.mark.parametrize("scheme", [None, {"quant_method": "mxfp8"}], ids=["undeclared", "mxfp8"])
def test_stacks_of_experts_in_mxfp8_and_nvfp4(scheme, tmp_path):
    folder, plain = with_packed_experts(tmp_path, scheme)
    gate = describe(folder, Options(), download=False).weights["blk.0.ffn_gate_exps.weight"]
    assert gate.type.dtype.name == ("f16" if scheme else "nvfp4")
    assert worst_kl(expected_logits(plain), logits_of(folder, strict=True, precision="high")) < KL_LIMIT
    file = written(folder, tmp_path)
    assert "blk.0.ffn_gate_up_exps.weight" in open_model(file).tensors
    np.testing.assert_allclose(exact_logits(file), expected_logits(plain), atol=1e-3)


@pytest.mark.parametrize("ending", ["w13_weight_outer_scale_denominator", "w13_weight_amax", "w2_weight_scale"])
def test_a_stack_without_one_of_its_scales_is_refused(ending, tmp_path):
    def lose(stored):
        del stored[next(name for name in stored if name.endswith(ending))]

    with pytest.raises(seamline.ModelFileError, match=ending.partition("_")[0]):
        seamline.plan(with_packed_experts(tmp_path, edit=lose)[0])


def test_mxfp4_stays_mxfp4(mxfp4):
    folder, expected = mxfp4
    weights = describe(folder, Options(), download=False).weights
    assert {weights[f"blk.1.ffn_{part}_exps.weight"].type.dtype.name for part in ("gate", "up", "down")} == {"mxfp4"}
    np.testing.assert_allclose(exact_logits(folder), expected, atol=1e-3)
    assert worst_kl(expected, logits_of(folder, strict=True, precision="high")) < KL_LIMIT


@pytest.mark.programs
def test_mxfp4_is_written_as_the_converter_writes_it(mxfp4, tmp_path):
    folder, expected = mxfp4
    np.testing.assert_allclose(exact_logits(gguf_of(folder)), expected, atol=1e-3)
    assert execute(["quantize", str(folder), str(tmp_path / "a.gguf"), "q8_0"]) == 0
    ours, theirs = (open_model(path).tensors for path in (tmp_path / "a.gguf", gguf_of(folder)))
    assert ours.keys() == theirs.keys()
    for name in (name for name in theirs if "_exps" in name):
        np.testing.assert_array_equal(ours[name].data(), theirs[name].data())


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (SCALE, None, r"up_proj\.weight is f8_e4m3\[96,64\], but has no"),
        (SCALE, lambda scales: scales[:, :1], r"weight_scale_inv is f32\[2,1\], which does not suit"),
        (SCALE, lambda scales: scales.int(), r"weight_scale_inv is i32"),
        (CODES, lambda codes: codes[..., :8], r"down_proj_blocks is u8\[4,64,3,8\], but must be"),
        (CODES.replace("blocks", "scales"), None, r"down_proj_blocks needs .*down_proj_scales"),
        (CODES.replace("blocks", "scales"), lambda exponents: exponents[1:], r"a byte for each of its blocks"),
    ],
)
def test_a_damaged_tensor_is_named(name, edit, message, tmp_path):
    source = checkpoint("qwen3" if name == SCALE else "gpt-oss")
    stored, _ = in_fp8(source, "blocks") if name == SCALE else in_mxfp4(source)
    tensor = stored.pop(name)
    stored |= {name: edit(tensor)} if edit else {}
    with pytest.raises(seamline.ModelFileError, match=message):
        seamline.plan(saved(source, tmp_path / "a", stored, BLOCKS if name == SCALE else {"quant_method": "mxfp4"}))


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "gptq"},
        {"load_in_4bit": True},
        MODELOPT | {"quant_algo": "W4A8_AWQ"},
        COMPRESSED | {"format": "mixed-precision", "config_groups": {"a": {"format": "int-quantized"}}},
        BLOCKS | {"expert_dtype": "fp4"},
        COMPRESSED | {"format": "pack-quantized"},
        COMPRESSED | {"transform_config": {"config_groups": {}}},
    ],
)
def test_any_other_scheme_is_refused(scheme, tmp_path):
    source = checkpoint("qwen3")
    with pytest.raises(seamline.UnsupportedError, match=r"only MXFP4, NVFP4 and FP8.*Use its GGUF"):
        seamline.plan(saved(source, tmp_path / "a", load_file(source / "model.safetensors"), scheme))
