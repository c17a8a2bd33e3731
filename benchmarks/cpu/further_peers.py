"""Peers that load for their turn and then leave, since memory may not hold them all."""

import json
import random
import string
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import tokenizers
from gguf import TokenType

import seamline
from seamline.formats import open_model

from .. import ik_llama_cpp
from ..peer_cache import cached
from ..processes import BenchmarkError, run
from .engines import Setup, warmed_up
from .worker import worker

IK, MISTRAL_RS, TRANSFORMERS = "ik_llama.cpp", "mistral.rs", "transformers"
_VERSIONS = {"mistralrs": "0.9.5", "accelerate": "1.16.0"}
"""transformers needs accelerate to read a GGUF file."""
_HERE = Path(__file__).parent
_PROMPT_OF_DECODE = 2
_QUIET = {"HF_HUB_OFFLINE": "1", "RUST_BACKTRACE": "0", "NO_COLOR": "1"}
"""So that the last line of a peer that fails says why."""
_SMALL_FILE = 512 << 20

Speeds = dict[str, float]


def time_ik_llama_cpp(setup: Setup) -> Speeds:
    """The better of with and without its repacking at load, under its defaults of flash attention and fused experts."""
    both = [_ik_llama_bench(setup, repacks) for repacks in (0, 1)]
    return {phase: max(speeds[phase] for speeds in both) for phase in both[0]}


def _ik_llama_bench(setup: Setup, repacks: int) -> Speeds:
    # Its warm-up is one token, and the page faults of a first prefill would weigh against it on a small file.
    repeats = 3 if setup.file.stat().st_size < _SMALL_FILE else 1
    flags = (
        "-p",
        setup.prompt,
        "-n",
        setup.generate,
        "-t",
        setup.threads,
        "-r",
        repeats,
        "-rtr",
        repacks,
        "-o",
        "json",
    )
    try:
        printed = run(ik_llama_cpp.llama_bench(setup.avx2_only), "-m", setup.file, *flags)
    except BenchmarkError as error:
        raise BenchmarkError(f"{IK} failed: {str(error).splitlines()[-1]}") from None
    tests = json.loads(printed[printed.index("[") :])
    return {"prefill" if test["n_prompt"] else "decode": median(test["samples_ts"]) for test in tests}


def time_mistral_rs(setup: Setup) -> Speeds:
    """It takes only text, and times itself."""
    threads = dict.fromkeys(("RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"), str(setup.threads))
    environment = {"PYTHONPATH": str(_installed_apart("mistralrs")), **_QUIET, **threads}
    # -S leaves this environment's packages out, and -P the script's folder.
    command = (sys.executable, "-S", "-P", _HERE / "mistral_rs_worker.py", setup.file.absolute())
    tokenizer = seamline.load_tokenizer(setup.file)
    with _tokenizer_of_a_shape(setup.file) as own, worker(MISTRAL_RS, *command, *own, environment=environment) as ask:

        def speed(phase: str, count: int) -> float:
            text = _random_text(tokenizer, count if phase == "prefill" else _PROMPT_OF_DECODE)
            return float(ask(phase, count, json.dumps(text)))

        return _turn(setup, speed)


def time_transformers(setup: Setup) -> Speeds:
    """It expands the file's weights to f32."""
    needed = 4 * sum(prod(tensor.type.bounds) for tensor in open_model(setup.file).tensors.values())
    if 1.5 * needed > psutil.virtual_memory().available:
        raise BenchmarkError(f"{TRANSFORMERS} would need {needed / 2**30:.0f} GiB for these weights in f32")
    command = (sys.executable, "-P", _HERE / "transformers_worker.py", setup.file.absolute(), setup.threads)
    environment = {"PYTHONPATH": str(_installed_apart("accelerate")), **_QUIET}
    with worker(TRANSFORMERS, *command, environment=environment) as ask:
        return _turn(setup, lambda phase, count: float(ask(phase, count)))


def _turn(setup: Setup, speed: Callable[[str, int], float]) -> Speeds:
    timer = warmed_up(setup, speed)
    return {phase: timer(phase) for phase in setup.tokens}


def _installed_apart(package: str) -> Path:
    """A folder with one wheel in it, so that this environment stays as it is."""

    def install(folder: Path) -> None:
        pip_install = (sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:")
        run(*pip_install, "--target", folder, f"{package}=={_VERSIONS[package]}")

    return cached(f"{package}-{_VERSIONS[package]}", install)


@contextmanager
def _tokenizer_of_a_shape(file: Path) -> Iterator[list[Path]]:
    """None for a real model. A shape's vocabulary is mostly unused tokens, which mistral.rs takes minutes to add."""
    keys = open_model(file).metadata
    kinds = list(keys.get("tokenizer.ggml.token_type", ()))
    if kinds.count(TokenType.UNUSED) <= len(kinds) // 2:
        yield []
        return
    vocabulary = {token: index for index, token in enumerate(keys["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with TemporaryDirectory() as folder:
        tokenizer.save(str(path := Path(folder, "tokenizer.json")))
        yield [path]


def _random_text(tokenizer: seamline.Tokenizer, tokens: int) -> str:
    letters = "".join(random.Random(0).choices(string.ascii_lowercase + " " * 6, k=8 * tokens))
    return tokenizer.decode(tokenizer.encode(letters)[:tokens])


FURTHER_PEERS: dict[str, Callable[[Setup], Speeds]] = {
    IK: time_ik_llama_cpp,
    MISTRAL_RS: time_mistral_rs,
    TRANSFORMERS: time_transformers,
}
PREPARATIONS: dict[str, Callable[[], object]] = {
    IK: ik_llama_cpp.llama_bench,
    MISTRAL_RS: partial(_installed_apart, "mistralrs"),
    TRANSFORMERS: partial(_installed_apart, "accelerate"),
}
