"""Tiny random checkpoints that read images, with transformers' processors, and their GGUFs from llama.cpp's converter.

folder = seeing_checkpoint("gemma3")
model, projector = seeing_ggufs()["gemma3"]  # needs the marker `programs`
messages, inputs = asking(noise(40, 30), "What?"), processed(processor_of(folder), noise(40, 30), "What?")
"""

import base64
import io
import json
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import tiny_models
import tokenizers
from model_edits import edited_gguf, written
from PIL import Image, ImageDraw

import seamline
from seamline.engine.diagnostics import random_checkpoint
from seamline.engine.images.projector import Projector
from seamline.engine.model import Model
from seamline.formats import open_model
from seamline.options import Options

VOCABULARY = tiny_models.VOCABULARY + 32
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
_GEMMA3_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_ADDED = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *_GEMMA3_TOKENS.values(),
    *_GEMMA4_TOKENS.values(),
]
IDS = {token: tiny_models.VOCABULARY + number for number, token in enumerate(_ADDED)}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_VIT = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


def _text(name, **changes):
    config = tiny_models.CONFIGS[name]
    return config.get("text_config", config) | {"vocab_size": VOCABULARY, "max_position_embeddings": 1024} | changes


def _qwen(model_type, text, deepstack):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
    sections = [6, 5, 5] if deepstack else [2, 1, 1]
    vision = {"hidden_size": 64, "intermediate_size": 112, "depth": 3, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 36, "spatial_merge_size": 2}
    text = _text(text, rms_norm_eps=1e-6, rope_parameters=rope | {"mrope_section": sections})
    return {
        "model_type": model_type,
        "text_config": {key: value for key, value in text.items() if key not in ("rope_theta", "rope_scaling")},
        "vision_config": vision | {"deepstack_visual_indexes": deepstack},
        "image_token_id": IDS["<|image_pad|>"],
        "video_token_id": IDS["<|video_pad|>"],
        "vision_start_token_id": IDS["<|vision_start|>"],
        "vision_end_token_id": IDS["<|vision_end|>"],
        "tie_word_embeddings": text["tie_word_embeddings"],
    }


def _gemma4(text, **vision):
    return {
        "model_type": "gemma4",
        "text_config": text | {"pad_token_id": 0},
        "vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 840} | vision,
        "audio_config": None,
        **{f"{kind}_token_id": IDS[f"<|{kind}|>"] for kind in ("image", "video", "audio")},
    }


CONFIGS = {
    "smolvlm": {
        "model_type": "idefics3",
        "text_config": _text(
            "llama", tie_word_embeddings=False, rope_scaling=None, architectures=["VLlama3ForCausalLM"]
        ),
        "vision_config": _VIT | {"image_size": 24},
        "scale_factor": 2,
        "image_token_id": IDS["<image>"],
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _text("gemma3", final_logit_softcapping=None),  # with a tower, transformers leaves the cap out
        "vision_config": _VIT | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        "image_token_index": IDS["<image_soft_token>"],
    },
    "gemma4": _gemma4(_text("gemma4", vocab_size_per_layer_input=VOCABULARY), use_clipped_linears=True),  # as E2B
    "gemma4-both-ways": _gemma4(  # as 31B
        _text("gemma4moe", enable_moe_block=False, use_bidirectional_attention="vision"), standardize=True
    ),
    "qwen3vl": _qwen("qwen3_vl", "qwen3vl", [0, 2]),
    "qwen3vlmoe": _qwen("qwen3_vl_moe", "qwen3vlmoe", [1]),
    "qwen35": _qwen("qwen3_5", "qwen35", []),
}


def _processor(model_type, tokenizer_of):
    import transformers as t

    def template(marker):
        return {"chat_template": _TEMPLATE.replace("IMAGE", marker)}

    def without_video(kind):
        """Its processor would need torchvision."""
        return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})

    if model_type == "idefics3":
        images = t.Idefics3ImageProcessorPil(size={"longest_edge": 70}, max_image_size={"longest_edge": 24}, **_COLOURS)
        return t.Idefics3Processor(images, tokenizer_of({}), image_seq_len=9, **template("<image>"))
    if model_type == "gemma3":
        images = t.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, **_COLOURS)
        tokenizer = tokenizer_of(_GEMMA3_TOKENS)
        return t.Gemma3Processor(images, tokenizer, image_seq_length=36, **template("<start_of_image>"))
    if model_type == "gemma4":
        return without_video(t.Gemma4Processor)(
            feature_extractor=t.Gemma4AudioFeatureExtractor(),
            image_processor=t.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
            tokenizer=tokenizer_of(_GEMMA4_TOKENS),
            video_processor=None,
            **template("<|image|>"),
        )
    images = t.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 3000}, **_COLOURS)
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return without_video(t.Qwen3VLProcessor)(images, tokenizer_of({}), None, **template(marker))


@cache
def seeing_checkpoint(name):
    """Made once in a process, and shared: copy it before changing it."""
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()
    config, folder = CONFIGS[name], Path(tempfile.mkdtemp(dir=tiny_models._scratch().name)) / "tiny"
    with patch.object(random_checkpoint, "model_class", lambda _: transformers.AutoModelForImageTextToText):
        model = random_checkpoint.random_model(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))))
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):  # near enough to bite, but for some that are left open
            tensor.fill_((float("inf") if "o_proj.in" in key else 2.5) * (1 if key.endswith("x") else -0.8))
        elif "patch_emb" in key and tensor.ndim > 3:
            tensor /= tensor[0].numel() ** 0.5 / 2
        elif "vision_tower" in key and key.endswith("q_norm.weight"):  # its attention has no scale
            tensor /= 3
    model.save_pretrained(folder)
    tiny_models.with_tensors_as_published(folder, config["model_type"])
    if getattr(model.config.text_config, "mtp_num_hidden_layers", 0):  # the converter wants one
        tiny_models.add_mtp_block(folder, model.config.text_config)
    published = {"architectures": [type(model).__name__], **config}
    (folder / "config.json").write_text(json.dumps(published), "utf-8")

    def tokenizer_of(names):
        trained = tokenizers.Tokenizer.from_str(tiny_models._trained_tokenizer())
        trained.add_special_tokens(_ADDED)
        ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), tiny_models.MARKERS[0])
        return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, extra_special_tokens=names, **ends)

    processor = _processors[folder] = _processor(config["model_type"], tokenizer_of)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    images = processor.image_processor.to_dict() | {"image_seq_length": config.get("mm_tokens_per_image")}
    if name.startswith("gemma4"):  # as transformers saves it today
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}), "utf-8")
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(images), "utf-8")
    return folder


_processors = {}


def processor_of(folder):
    """With Pillow's resizing. torchvision's differs from it by a grey level here and there."""
    return _processors[folder]


@cache
def oracle_of(folder):
    import torch
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


@cache
def seeing_ggufs():
    """By name: the language model, and its projector."""
    folders = [seeing_checkpoint(name) for name in CONFIGS]
    pairs = zip(tiny_models.ggufs_of(folders), tiny_models.ggufs_of(folders, mmproj=True), strict=True)
    return dict(zip(CONFIGS, pairs, strict=True))


def with_processors_limits(folder, projector, path):
    """The converter leaves them out, and those of published models then hold."""
    images = processor_of(folder).image_processor
    if tokens := getattr(images, "max_soft_tokens", None):
        limits = {"max": tokens * (images.patch_size * images.pooling_kernel_size) ** 2}
    else:
        limits = (
            {"min": images.size.shortest_edge, "max": images.size.longest_edge} if images.size.shortest_edge else {}
        )
    keys = {f"vision.image_{end}_pixels": np.uint32(pixels) for end, pixels in limits.items()}
    return edited_gguf(projector, path, keys=keys)


@cache
def written_ggufs():
    """The tiny SmolVLM and its projector, without llama.cpp: for tests of finding and refusing files."""
    source, folder = seeing_checkpoint("smolvlm"), Path(tempfile.mkdtemp(dir=tiny_models._scratch().name))
    writer = gguf.GGUFWriter(folder / "mmproj.gguf", "clip")
    sizes = {"embedding_length": 64, "feed_forward_length": 112, "block_count": 2, "attention.head_count": 2}
    sizes |= {"patch_size": 4, "image_size": 24, "preproc_image_size": 70, "projection_dim": 64}
    keys = {
        f"vision.{key}": value for key, value in (sizes | _COLOURS | {"attention.layer_norm_epsilon": 1e-6}).items()
    }
    for key, value in (keys | {"has_vision_encoder": True, "use_gelu": True, "projector_type": "idefics3"}).items():
        writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, weight in projector_of(source).weights.items():
        values = weight.rows(slice(None)).view(np.float32).reshape(weight.type.shape)
        writer.add_tensor(name.replace("vision.", "v.").replace("v.mm.", "mm."), values.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return written(source, folder), folder / "mmproj.gguf"


def projector_of(model, projector=None, **options):
    file = open_model(model)
    return Projector(open_model(projector) if projector else file, Model(file, Options(**options)))


def rows_of(projector, pictures, **options):
    weights = {name: each.rows(slice(None)) for name, each in projector.weights.items()}
    with seamline.compile(projector.graph(), weights, **options) as program:
        runs = [part for picture in pictures for part in projector.layout(picture) if not isinstance(part, str)]
        return np.concatenate([program(**run.inputs()[0])["rows"] for run in runs])


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def drawing(width=640, height=480):
    """A red circle and a blue square on white."""
    image = Image.new("RGB", (width, height), "white")
    pen, unit = ImageDraw.Draw(image), min(width // 8, height // 3)
    pen.ellipse((unit, height // 2 - unit, 3 * unit, height // 2 + unit), "red")
    pen.rectangle((5 * unit, height // 2 - unit, 7 * unit, height // 2 + unit), "blue")
    return image


def image_part(image):
    image.save(file := io.BytesIO(), "png")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in parts]
    return [{"role": "user", "content": content}]


def processed(processor, *parts):
    """What transformers makes of that message."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")


def reply_logits(llm, messages, tokens):
    """The logits before each of `tokens`, which the reply is made to have, and the prompt's length."""
    rows = []

    def force(ids, logits):
        rows.append(logits)
        return np.where(np.arange(len(logits)) == tokens[len(rows) - 1], 0, -np.inf)

    reply = llm.chat(messages, max_tokens=len(tokens), temperature=0, ignore_eos=True, logits_processor=force)
    return np.array(rows), reply.prompt_tokens


def expected_reply_logits(model, inputs, tokens):
    """As `reply_logits`, from transformers."""
    import torch

    length, more = inputs["input_ids"].shape[1], torch.tensor([tokens[:-1]])
    added = {
        "input_ids": more,
        "attention_mask": more * 0 + 1,
        "token_type_ids": more * 0,
        "mm_token_type_ids": more * 0,
    }
    longer = {key: torch.cat([each, added[key]], 1) if key in added else each for key, each in inputs.items()}
    return model(**longer, use_cache=False).logits[0, length - 1 :].numpy(), length
