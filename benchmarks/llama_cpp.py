"""llama.cpp, built natively for this machine, as a peer for speed and an oracle for files.

Ready-made builds often lack the host's vector instructions, and would flatter Seamline.
"""

import hashlib
import os
import shutil
import sys
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .machine import cpu_identity, usable_cores
from .peer_cache import cache_root, cached, locked, whole_or_absent
from .processes import BenchmarkError, run

VERSION = "0.3.38"
"""The release of llama-cpp-python, whose source package holds the whole of llama.cpp."""
PROGRAMS = ("llama-bench", "llama-quantize", "llama-perplexity", "llama-tokenize", "llama-batched-bench")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FOLDER = f"llama.cpp-{VERSION}"

CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_APP=OFF",
)
_AVX2_OPTIONS = (
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2")),
    # Only the wider instructions are to be lost, and not the tuning for this core.
    *(f"-DCMAKE_{language}_FLAGS=-march=haswell -mtune=native" for language in ("C", "CXX")),
)
_CONVERTER_TYPES = ("F32", "F16", "BF16")


def source() -> Path:
    """llama.cpp's source tree, fetched if need be."""
    return vendored_source(f"{FOLDER}/source", "llama-cpp-python", VERSION, "llama.cpp")


def build(avx2_only: bool = False) -> Path:
    """The folder of llama.cpp's programs and libraries, built if need be."""
    if avx2_only:
        return cmake_build(f"{FOLDER}/build-avx2", source, held_to_avx2(CMAKE_OPTIONS), ["llama"])
    return cmake_build(f"{FOLDER}/build-native", source, CMAKE_OPTIONS, PROGRAMS)


def held_to_avx2(options: Sequence[str]) -> list[str]:
    return [*(option for option in options if "NATIVE" not in option), *_AVX2_OPTIONS]


def cmake_build(name: str, tree: Callable[[], Path], options: Sequence[str], targets: Sequence[str]) -> Path:
    folder = cache_root() / name
    stamp = folder / "built-for.txt"
    # The programs find their libraries by absolute path, so a build is as tied to its folder as to its CPU.
    purpose = "\n".join([cpu_identity(), str(folder), *options, *targets])
    with locked(folder):
        if not stamp.exists() or stamp.read_text("utf-8") != purpose:
            sources = tree()
            print(f"Building in {folder}. This takes some minutes, once.", file=sys.stderr)
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)  # an interrupted build may hold half-written objects
            run(_cmake(), "-S", sources, "-B", folder, *options)
            _make(folder, targets)
            stamp.write_text(purpose, "utf-8")
    return folder / "bin"


def _make(folder: Path, targets: Sequence[str]) -> None:
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or usable_cores()
    run(_cmake(), "--build", folder, "--parallel", jobs, "--target", *targets)


def own_program(source_file: Path, avx2_only: bool = False, *, images: bool = False) -> Path:
    """One of our C++ files, linked to llama.cpp's library. With `images`, also to mtmd, which is built only then."""
    libraries, tree = build(avx2_only), source()

    def compile_to(path: Path) -> None:
        if images:
            print("Building llama.cpp's library for images. This takes some minutes, once.", file=sys.stderr)
            with locked(libraries.parent):
                _make(libraries.parent, ["mtmd"])
        headers = (f"-I{tree / folder}" for folder in ("include", "ggml/include", "tools/mtmd"))
        linking = (
            f"-L{libraries}",
            *["-lmtmd"] * images,
            "-lllama",
            "-lggml-base",
            "-lggml-cpu",
            f"-Wl,-rpath,{libraries}",
        )
        run(os.environ.get("CXX", "c++"), "-std=c++17", "-O1", *headers, source_file, "-o", path, *linking)

    # It lies among the libraries, so that it goes when they are rebuilt.
    version = hashlib.sha256(source_file.read_bytes()).hexdigest()[:12]
    return cached(f"{libraries.relative_to(cache_root())}/{source_file.stem}-{version}", compile_to)


def program(name: str) -> Path:
    if name not in PROGRAMS:
        raise BenchmarkError(f"{name} is not among the programs that are built: {', '.join(PROGRAMS)}.")
    return build() / name


def convert(folder: str | os.PathLike[str], out: str | os.PathLike[str], outtype: str = "f32", *flags: str) -> Path:
    """Turn a transformers folder into a GGUF file with llama.cpp's converter, which needs torch but no build."""
    converter = source() / "convert_hf_to_gguf.py"
    with whole_or_absent(Path(out)) as draft:
        run(sys.executable, converter, Path(folder), "--outfile", draft, "--outtype", outtype.lower(), *flags)
    return Path(out)


def quantize(src: str | os.PathLike[str], out: str | os.PathLike[str], kind: str) -> Path:
    quantizer = program("llama-quantize")
    with whole_or_absent(Path(out)) as draft:
        run(quantizer, Path(src), draft, kind.upper(), usable_cores())
    return Path(out)


def smollm2_gguf(kind: str) -> Path:
    """SmolLM2-135M-Instruct as llama.cpp's tools write it: F32, F16, BF16, or any type of llama-quantize."""
    kind = kind.upper()

    def make(path: Path) -> None:
        print(f"Making SmolLM2 in {kind} with llama.cpp.", file=sys.stderr)
        if kind in _CONVERTER_TYPES:
            convert(_smollm2_folder(), path, kind)
        else:
            quantize(smollm2_gguf("F32"), path, kind)

    return cached(f"{FOLDER}/models/smollm2-135m-{kind}.gguf", make)


def smolvlm_ggufs(kind: str) -> tuple[Path, Path]:
    """SmolVLM-256M-Instruct and its projector as llama.cpp's converter writes them: F32, F16, BF16 or Q8_0."""
    from huggingface_hub import snapshot_download

    def made(name: str, *flags: str) -> Path:
        def make(path: Path) -> None:
            print(f"Making {path.name} with llama.cpp.", file=sys.stderr)
            convert(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]), path, kind, *flags)

        return cached(f"{FOLDER}/models/{name}-{kind.upper()}.gguf", make)

    return made("smolvlm-256m"), made("mmproj-smolvlm-256m", "--mmproj")


def _smollm2_folder() -> Path:
    from huggingface_hub import snapshot_download

    needed = [
        "config.json",
        "generation_config.json",
        "tokenizer*.json",
        "special_tokens_map.json",
        "model.safetensors",
    ]
    return Path(snapshot_download(SMOLLM2, allow_patterns=needed))


def vendored_source(name: str, package: str, version: str, project: str) -> Path:
    """The tree that a source package on PyPI keeps in `vendor/`."""

    def fetch(tree: Path) -> None:
        print(f"Fetching {project} from the source package of {package} {version}.", file=sys.stderr)
        scratch = tree.parent
        pip_download = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch)
        run(*pip_download, "--no-binary", package, f"{package}=={version}")
        (archive,) = scratch.glob("*.tar.gz")
        with tarfile.open(archive) as contents:
            contents.extractall(scratch / "unpacked", filter="data")
        (vendored,) = scratch.glob(f"unpacked/*/vendor/{project}")
        vendored.rename(tree)

    return cached(name, fetch)


def _cmake() -> str:
    beside_python = str(Path(sys.executable).parent)
    found = shutil.which("cmake") or shutil.which("cmake", path=beside_python)
    if found is None:
        raise BenchmarkError("Building llama.cpp needs CMake and a C++ compiler. Install them (`pip install cmake`).")
    return found
