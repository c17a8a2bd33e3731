"""What an offline machine lacks: packed on one with a network, and used from a bare checkout with no install."""

import os
import re
import shutil
import sys
import tarfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import patch
from zipfile import ZipFile

from ..processes import BenchmarkError, run

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "gpu-bundle"
LLAMA_CPP = "llama.cpp.tar.xz"
HEADERS = "spare-headers"
"""A folder in that archive, for those that a small CUDA toolkit lacks."""
CHECKPOINTS = "checkpoints"
_NEWEST = ("inkling2", "inkling2_loop")
"""The architectures whose tiny checkpoints are packed, as transformers 5.17 cannot make them."""
MOST_BYTES = 48 << 20
"""With the checkout, it should fit a transfer of 64 MiB."""
_LACKING = ("gguf", "platformdirs", "pillow")
"""What the check imports, and an image with torch, transformers, llvmlite and pytest may not have."""
_NVML = "nvidia-nvml-dev==13.0.*"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64", "manylinux2010_x86_64")
_TOOLS = ("llama-bench", "batched-bench")
_SOURCES = ("CMakeLists.txt", "LICENSE", "cmake", "common", "ggml", "include", "licenses", "src", "vendor")
_OTHER_BACK_END = re.compile(r"ggml/src/ggml-(?!cpu$|cuda$)[^/]+")


def pack(python_version: str) -> int:
    """Gives its size."""
    from .. import llama_cpp
    from ..peer_cache import whole_or_absent

    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    wanted = [_NVML, *(each for each in dependencies if re.split(r"[^\w-]", each)[0] in _LACKING)]
    target = [f"--python-version={python_version}", *(f"--platform={each}" for each in _PLATFORMS)]
    with whole_or_absent(FOLDER) as draft:
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *target, "-d", draft, *wanted)
        (nvml,) = draft.glob("nvidia_nvml*.whl")
        with ZipFile(nvml) as wheel:
            header = wheel.read(next(name for name in wheel.namelist() if name.endswith("/nvml.h")))
        nvml.unlink()
        write_trimmed(llama_cpp.source(), draft / LLAMA_CPP, header)
        for name in _NEWEST:
            shutil.copytree(from_tests("tiny_models").checkpoint(name), draft / CHECKPOINTS / name)
        size = sum(file.stat().st_size for file in draft.rglob("*"))
        if size > MOST_BYTES:
            raise BenchmarkError(f"The bundle would take {size >> 20} MiB, and the limit is {MOST_BYTES >> 20}.")
        shutil.rmtree(FOLDER, ignore_errors=True)
    return size


def write_trimmed(source: Path, archive: Path, nvml_header: bytes) -> None:
    """All of llama.cpp that its two benchmarks need, with CUDA."""

    def if_needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.isdir() and _OTHER_BACK_END.fullmatch(member.name) else member

    # The original list names every tool.
    tools = "find_package(Threads REQUIRED)\n" + "".join(f"add_subdirectory({tool})\n" for tool in _TOOLS)
    with tarfile.open(archive, "w:xz", preset=1) as contents:
        for name in (*_SOURCES, *(f"tools/{tool}" for tool in _TOOLS)):
            contents.add(source / name, name, filter=if_needed)
        for name, data in {"tools/CMakeLists.txt": tools.encode(), f"{HEADERS}/nvml.h": nvml_header}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            contents.addfile(member, BytesIO(data))


@contextmanager
def opened() -> Iterator[None]:
    """Meanwhile this process and its children can import the wheels, and this checkout as `seamline`."""
    with TemporaryDirectory(prefix="seamline-site-") as site:
        Path(site, "seamline").symlink_to(ROOT, target_is_directory=True)
        wheels = {wheel.name.partition("-")[0].lower(): wheel for wheel in FOLDER.glob("*.whl")}
        for name in (name for name in _LACKING if not _is_installed(name)):
            if name not in wheels:
                raise BenchmarkError(
                    f"{name} is not installed, and not in {FOLDER}. Run `pip install -e '.[cuda,test]'`, or bring "
                    "that folder from a machine where `python -m benchmarks.gpu_check --pack` has run."
                )
            with ZipFile(wheels[name]) as contents:
                contents.extractall(site)
        search = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        with patch.dict(os.environ, PYTHONPATH=search), patch.object(sys, "path", [site, *sys.path]):
            yield


def from_tests(module: str) -> ModuleType:
    sys.path.extend(str(ROOT / folder) for folder in ("tests", "tests/cuda"))
    return import_module(module)


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))
