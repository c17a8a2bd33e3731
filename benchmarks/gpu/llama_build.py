"""Builds llama.cpp's benchmarks with CUDA. Ninja goes on from wherever an earlier attempt was stopped."""

import shutil
import tarfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from .. import llama_cpp
from ..peer_cache import cached, locked
from ..processes import BenchmarkError, run
from . import bundle
from .setting import Setting
from .worker import NotApplicableError

_OPTIONS = (
    "-GNinja",
    "-DGGML_CUDA=ON",
    "-DGGML_CUDA_NCCL=OFF",
    "-DGGML_CUDA_FA_QUANTS=f16-f16",  # the only cache that is timed
)


def build(setting: Setting) -> Path:
    """Gives llama-bench. A rehearsal stops at the list of what would be compiled."""
    if missing := [tool for tool in ("nvcc", "cmake", "ninja") if not shutil.which(tool)]:
        raise NotApplicableError(f"{missing[0]} is not on the PATH. Put it there, or give --llama-bench.")
    if not (archive := bundle.FOLDER / bundle.LLAMA_CPP).exists():
        raise NotApplicableError("llama.cpp's source is not here. Run with --pack first, or give --llama-bench.")

    def unpack(tree: Path) -> None:
        with tarfile.open(archive) as contents:
            contents.extractall(tree, filter="data")

    source, capability = cached(f"{llama_cpp.FOLDER}/source-trimmed", unpack), setting.facts["capability"]
    folder = source.with_name(f"build-sm{capability}")
    with locked(folder):
        if not (configured := folder / "configured").exists():
            target = f"-DCMAKE_CUDA_ARCHITECTURES={capability}-real"
            shutil.rmtree(folder, ignore_errors=True)
            _configure(
                source / bundle.HEADERS,
                "cmake",
                "-S",
                source,
                "-B",
                folder,
                *llama_cpp.CMAKE_OPTIONS,
                *_OPTIONS,
                target,
            )
            configured.touch()
        jobs = ["-n"] if setting.rehearse else ["-j", setting.facts["cores"]]
        steps = run("ninja", "-C", folder, *jobs, "llama-bench", "llama-batched-bench").splitlines()
    if setting.rehearse:
        raise NotApplicableError(f"A rehearsal compiles nothing. Ninja's dry run ended with: {steps[-1]}")
    return folder / "bin" / "llama-bench"


def _configure(headers: Path, *command: str | Path) -> None:
    """A toolkit may be little more than its compiler."""
    command += (f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter{headers}",)  # the toolkit's own come first
    remedies: dict[str, Callable[[], list[str]]] = {
        "CUDA::cublas": lambda: _torchs_cublas(headers),
        "CUDA::cuda_driver": lambda: ["-DGGML_CUDA_NO_VMM=ON"],
    }
    while True:
        try:
            run(*command)
            return
        except BenchmarkError as error:
            if not (lacking := next((name for name in remedies if name in str(error)), None)):
                raise
            command += tuple(remedies.pop(lacking)())


def _torchs_cublas(headers: Path) -> list[str]:
    """CMake's options for the wheel that torch brings."""
    wheels = [each for name in ("nvidia-cublas", "nvidia-cublas-cu12") for each in metadata.distributions(name=name)]
    files = {file.name.partition(".so")[0]: Path(file.locate()) for wheel in wheels[:1] for file in wheel.files or ()}
    if not files.keys() >= {"libcublas", "libcublasLt", "cublas_v2.h"}:
        raise NotApplicableError("The CUDA toolkit has no cuBLAS. Install it, or give --llama-bench.")
    for name in (name for name in files if name.endswith(".h")):
        shutil.copy(files[name], headers)
    return [f"-DCUDA_{name}_LIBRARY={files[f'lib{name}']}" for name in ("cublas", "cublasLt")]
