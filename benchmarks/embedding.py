"""Embedding sentences of mixed length, tokenizing included, against sentence-transformers, llama.cpp and ONNX Runtime.

python -m benchmarks.embedding
python -m benchmarks.embedding --sentences 200 --peers --repeats 5

Each peer runs at the best of several settings, chosen on a sample. The engines take turns, and the best run counts.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import seamline

from . import llama_cpp
from .machine import usable_cores
from .peer_cache import cached
from .processes import run
from .table import markdown_table

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PEERS = ("sentence-transformers", "llama.cpp", "onnxruntime")
_SAMPLE, _MOST_WORDS = 64, 80

Vectors = NDArray[np.float32]
Embed = Callable[[Sequence[str]], tuple[Vectors, float]]
"""Gives the vectors, and the seconds that they took."""


class Engine(NamedTuple):
    name: str
    settings: dict[str, Embed]


def sentences(count: int) -> list[str]:
    """Runs of words from a text: 17 in the median, and from 3 to 80."""
    words, random = (Path(__file__).parent / "prose.txt").read_text("utf-8").split(), np.random.default_rng(0)
    lengths = random.lognormal(np.log(17), 0.7, count).clip(3, _MOST_WORDS).astype(int)
    starts = random.integers(len(words) - _MOST_WORDS, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def model_folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "vocab.txt", "*.model"]))


def llama_cpp_embed(
    file: Path, texts: Sequence[str], *, batch: int = 512, flash: bool = False, threads: int = 1
) -> tuple[Vectors, float]:
    """Not normalised. Of a reranker, each row is the score of a whole prompt."""
    program = llama_cpp.own_program(Path(__file__).with_name("llama_embed.cpp"))
    with TemporaryDirectory() as scratch:
        lines, out = Path(scratch, "texts"), Path(scratch, "vectors")
        lines.write_text("".join(f"{text}\n" for text in texts), "utf-8")
        seconds = float(run(program, file, lines, out, threads, batch, int(flash)))
        return np.fromfile(out, np.float32).reshape(len(texts), -1), seconds


def _timed(embed: Callable[[Sequence[str]], Vectors]) -> Embed:
    def timed(texts: Sequence[str]) -> tuple[Vectors, float]:
        embed(texts[:8])
        start = time.perf_counter()
        return embed(texts), time.perf_counter() - start

    return timed


def _ours(model: str, threads: int, batch: int | None) -> Iterator[Engine]:
    for label in (None, "q8_0"):
        llm = seamline.load(model, devices="cpu", threads=threads, quantize=label, batch=batch)
        yield Engine(
            f"Seamline {label or 'f32'}", {"defaults" if batch is None else f"batch {batch}": _timed(llm.embed)}
        )


def _sentence_transformers(model: str, threads: int) -> Iterator[Engine]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    encode = SentenceTransformer(str(model_folder(model)), device="cpu").encode
    settings = {f"batch {size}": _timed(partial(encode, batch_size=size)) for size in (16, 32, 64)}
    yield Engine("sentence-transformers f32", settings)


def _llama_cpp(model: str, threads: int) -> Iterator[Engine]:
    for kind in ("f32", "f16", "q8_0"):
        convert = partial(llama_cpp.convert, model_folder(model), outtype=kind)
        file = cached(f"{llama_cpp.FOLDER}/models/{model.replace('/', '--')}-{kind}.gguf", convert)
        settings: dict[str, Embed] = {
            f"batch {batch}, flash attention {'on' if flash else 'off'}": partial(
                llama_cpp_embed, file, batch=batch, flash=flash, threads=threads
            )
            for batch in (128, 256, 512)
            for flash in (False, True)
        }
        yield Engine(f"llama.cpp {kind}", settings)


def _onnx_runtime(model: str, threads: int) -> Iterator[Engine]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(session: onnxruntime.InferenceSession, size: int, texts: Sequence[str]) -> Vectors:
        ids, vectors = [each.ids for each in tokenizer.encode_batch_fast(list(texts))], dict[int, Vectors]()
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        for chosen in (order[start : start + size] for start in range(0, len(order), size)):
            padded = np.array([ids[index] + [-1] * (len(ids[chosen[0]]) - len(ids[index])) for index in chosen])
            mask = (padded >= 0).astype(np.int64)
            hidden = session.run(None, {"input_ids": padded * mask, "attention_mask": mask, "token_type_ids": 0 * mask})
            vectors.update(zip(chosen, (mask[:, None].astype(np.float32) @ hidden[0])[:, 0], strict=True))
        return np.array([vectors[index] for index in range(len(ids))])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for kind, file in (("f32", "onnx/model.onnx"), ("int8", "onnx/model_quantized.onnx")):
        session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, file), options)
        settings = {f"batch {size}": _timed(partial(embed, session, size)) for size in (4, 8, 16, 32)}
        yield Engine(f"ONNX Runtime {kind}", settings)


def _best_setting(engine: Engine, texts: Sequence[str]) -> str:
    """On a sample. Peers that sort by length get the middle of that order, which has as little padding as the whole."""
    if len(engine.settings) == 1:
        return next(iter(engine.settings))
    start = max(len(texts) - _SAMPLE, 0) // 2
    sample = texts[:_SAMPLE] if "llama" in engine.name else sorted(texts, key=len)[start : start + _SAMPLE]
    return min(engine.settings, key=lambda name: engine.settings[name](sample)[1])


def lowest_cosine(ours: Vectors, theirs: Vectors) -> float:
    first, second = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in np.array([ours, theirs], float))
    return float((first * second).sum(axis=1).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a hub name; ONNX Runtime runs only the default")
    parser.add_argument("--sentences", type=int, default=2000)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--batch", type=int, help="Seamline's")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model, threads, texts = arguments.model, arguments.threads, sentences(arguments.sentences)
    engines = list(_ours(model, threads, arguments.batch))
    for name, make in zip(PEERS, (_sentence_transformers, _llama_cpp, _onnx_runtime), strict=True):
        if name in arguments.peers and (model == MODEL or make is not _onnx_runtime):
            engines += make(model, threads)
    chosen = [_best_setting(engine, texts) for engine in engines]
    runs = [[e.settings[c](texts) for e, c in zip(engines, chosen, strict=True)] for _ in range(arguments.repeats)]
    seconds = np.min([[taken for _, taken in turn] for turn in runs], axis=0)
    exact = next((index for index, engine in enumerate(engines) if engine.name.startswith(PEERS[0])), 0)
    rows = [
        [
            engine.name,
            setting,
            f"{len(texts) / taken:.0f}",
            *(f"{taken / ours:.2f}×" for ours in seconds[:2]),
            f"{lowest_cosine(vectors, runs[0][exact][0]):.6f}",
        ]
        for engine, setting, taken, (vectors, _) in zip(engines, chosen, seconds, runs[0], strict=True)
    ]
    print(f"{model}: {len(texts)} sentences, {threads} threads. Cosines are with {engines[exact].name}.\n")
    print(markdown_table(["Engine", "Setting", "Sentences/s", "Our f32 is", "Our q8_0 is", "Lowest cosine"], rows))


if __name__ == "__main__":
    main()
