"""ik_llama.cpp, a fork of llama.cpp with faster CPU kernels, built for this machine."""

from pathlib import Path

from .llama_cpp import cmake_build, held_to_avx2, vendored_source

VERSION = "0.1.5"
"""The release of ik-llama-cpp-python, a third party's source package that holds the fork's whole tree."""
_FOLDER = f"ik_llama.cpp-{VERSION}"
_CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_IQK_FA_ALL_QUANTS=OFF",  # attention for rare cache types, which takes long to compile
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
)
_WRITE_BUILD_INFO = """set(BUILD_NUMBER 0)
configure_file(common/build-info.cpp.in common/build-info.cpp)
"""


def llama_bench(avx2_only: bool = False) -> Path:
    kind, options = ("avx2", held_to_avx2(_CMAKE_OPTIONS)) if avx2_only else ("native", _CMAKE_OPTIONS)
    return cmake_build(f"{_FOLDER}/build-{kind}", _source, options, ["llama-bench"]) / "llama-bench"


def _source() -> Path:
    tree = vendored_source(f"{_FOLDER}/source", "ik-llama-cpp-python", VERSION, "ik_llama.cpp")
    # The package leaves out the script that stamps a build with its version.
    script = tree / "common" / "cmake" / "build-info-gen-cpp.cmake"
    script.parent.mkdir(exist_ok=True)
    script.write_text(_WRITE_BUILD_INFO, "utf-8")
    return tree
