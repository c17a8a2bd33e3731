"""Finds cards, and says what keeps one from being used. Without a card it imports nothing and reads a few files."""

import os
import shutil
import sys
import sysconfig
import warnings
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from ...errors import DeviceError, how_to_install
from ..interface import Backend, DeviceSettings
from . import DEFAULT_CAPABILITY, OLDEST_CAPABILITY

ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_TRITON = (3, 6)
_INSTALL = how_to_install("cuda")
HOW_TO_SILENCE = ". devices=cpu silences this"
_DESCRIBE = "To plan for a card that is not here, give its memory and no index, as in cuda@24GiB."


def usable_cards(graphs: bool, prefix: str = "", share: slice = slice(None)) -> tuple[list[Backend], list[str]]:
    """Every card that can be used, and a warning for those that cannot. Ranks on one machine each take a `share`."""
    if why_no_card_is_sought():
        return [], []
    if obstacle := _obstacle():
        return [], [f"an NVIDIA card is present and is not used: {obstacle}{HOW_TO_SILENCE}"]
    cards, missed = [], []
    for index in range(import_module("torch").cuda.device_count())[share]:
        try:
            cards.append(_real_card(DeviceSettings(f"{prefix}cuda:{index}"), None, graphs))
        except DeviceError as error:
            missed.append(str(error).removesuffix("."))
    return cards, missed


def why_no_card_is_sought() -> str | None:
    if _interpreting():
        return "TRITON_INTERPRET is set, so cuda:0 is Triton's interpreter, and is used only if it is named"
    if not (driver_is_loaded() or _card_is_on_the_bus()):
        return "this machine has no NVIDIA card"
    return "CUDA_VISIBLE_DEVICES hides every card" if _hidden() else None


def product_name(card: str) -> str:
    return str(import_module("torch").cuda.get_device_name(int(card.partition(":")[2])))


def open_card(settings: DeviceSettings, capability: int | None, graphs: bool) -> Backend:
    if _interpreting():
        if obstacle := _missing_package():
            raise DeviceError(f"{settings.name} cannot be interpreted: {obstacle}.")
        from .backend import CudaBackend
        from .hardware import Interpreter

        return CudaBackend(settings, capability or DEFAULT_CAPABILITY, Interpreter(), graphs)
    if not (driver_is_loaded() or _card_is_on_the_bus()):
        raise DeviceError(f"{settings.name} means a real card, and this machine has no NVIDIA card. {_DESCRIBE}")
    if obstacle := _obstacle():
        raise DeviceError(f"{settings.name} cannot be used: {obstacle}.")
    return _real_card(settings, capability, graphs)


def _real_card(settings: DeviceSettings, claimed: int | None, graphs: bool) -> Backend:
    from .backend import CudaBackend
    from .hardware import Hardware
    from .self_test import plain_families

    name, index = settings.name, int(settings.name.partition(":")[2])
    if index >= (count := import_module("torch").cuda.device_count()):
        raise DeviceError(f"There is no {name}: torch sees {count} card{'s' * (count != 1)}. {_DESCRIBE}")
    try:
        hardware = Hardware(index)
        capability = hardware.capability()
        if capability < OLDEST_CAPABILITY:
            raise DeviceError(f"{name} is sm_{capability} and is not used: cards from sm_{OLDEST_CAPABILITY} on run.")
        hardware.check()
        plain = plain_families(partial(CudaBackend, settings, capability, hardware, False), product_name(name))
        free = hardware.free_bytes()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"{name} cannot be used: {cause}. Check that torch's build suits the card.") from None
    if claimed not in (None, capability):
        raise DeviceError(f"{name} is sm_{capability}, not sm_{claimed}. Only a described card needs /sm.")
    if settings.budget is None or settings.budget > free:
        settings = replace(settings, budget=free, budget_is_probed=True)
    doubts = [
        f"{name} failed the test of its {family} kernels ({fault}), so it uses slower ones that passed. "
        "Another version of Triton may mend that"
        for family, fault in plain.items()
    ]
    settings = replace(settings, doubts=(*settings.doubts, *doubts))
    return CudaBackend(settings, capability, hardware, graphs, frozenset(plain))


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def driver_is_loaded() -> bool:
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll").exists()
    return any((ROOT / path).exists() for path in ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"))


def _card_is_on_the_bus() -> bool:
    def reads(path: Path, start: str) -> bool:
        try:
            return path.read_text("ascii").startswith(start)
        except OSError:
            return False

    devices = (ROOT / "sys/bus/pci/devices").glob("*")
    return any(reads(each / "vendor", _NVIDIA) and reads(each / "class", _DISPLAY_CLASS) for each in devices)


def _missing_package() -> str | None:
    for package in ("torch", "triton"):
        try:
            import_module(package)
        except (ImportError, OSError) as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == package
            return f"{package} {'is not installed' if absent else f'cannot be imported ({error})'}. {_INSTALL}"
    version = import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton is {version}, and the kernels need 3.6. {_INSTALL}"
    return None


def _python_headers() -> Path:
    return Path(sysconfig.get_path("include", "posix_prefix"))


def _obstacle() -> str | None:
    if not driver_is_loaded() and not (ROOT / "proc/driver/nvidia").exists() and not shutil.which("nvidia-smi"):
        return "its driver is not loaded. Install NVIDIA's driver, or give this container the card"
    if sys.platform != "linux":
        return "Triton runs only on Linux. Use WSL"
    if missing := _missing_package():
        return missing
    torch = import_module("torch")
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Run: pip install --force-reinstall torch"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            cause = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
            remedy = f"Check CUDA_VISIBLE_DEVICES, and that the driver has CUDA {torch.version.cuda}"
            return f"torch cannot reach it{cause}. {remedy}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launcher. Install gcc, or name one in CC"
    if not (_python_headers() / "Python.h").exists():
        return "Triton needs Python's headers for its launcher. Install them, as with apt install python3-dev"
    return None
