"""Compiles kernels to machine code, and loads that code into this process."""

import hashlib
import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from ...errors import DeviceError
from ...formats import quants
from ..source_files import source_files
from . import kernel_cache
from .dsl.kernel import Specialised
from .isa import HOST, Isa, best_isa

_lock = threading.Lock()
_addresses: dict[tuple[Specialised, Isa], int] = {}

if hasattr(os, "register_at_fork"):  # a fork waits for the kernel under way, as LLVM cannot be copied in mid-work
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(kernel: Specialised, isa: Isa) -> int:
    """The kernel's entry point. It stays valid until the process ends."""
    with _lock:
        address = _addresses.get((kernel, isa))
        if address is None:
            engine = _engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(object_code(kernel, isa)))
            engine.finalize_object()
            address = _addresses[kernel, isa] = engine.get_function_address(_symbol(kernel, isa))
        return address


def object_code(kernel: Specialised, isa: Isa) -> bytes:
    """From the disk cache, if it is there. The instruction set may be another architecture's."""
    symbol = _symbol(kernel, isa)
    code = kernel_cache.read(symbol)
    if code is None:
        code = bytes(target_machine(isa).emit_object(optimised(kernel, symbol, isa)))
        kernel_cache.write(symbol, code)
    return code


def optimised(kernel: Specialised, symbol: str, isa: Isa) -> Any:
    machine = target_machine(isa)
    module = binding.parse_assembly(kernel.write(symbol, isa))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled by hand, so a few clean-up passes do; LLVM's whole pipeline is far slower.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2)))
    return module


@cache
def target_machine(isa: Isa) -> Any:
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = _target(triple_for(isa.architecture, sys.platform))
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


def triple_for(architecture: str, system: str) -> str:
    if system == "win32":
        return f"{architecture}-pc-windows-msvc-elf"  # on Windows too, LLVM's loader is sound only for ELF
    if system == "darwin":
        return f"{architecture}-apple-darwin"
    if system == "linux":
        return f"{architecture}-unknown-linux-gnu"
    return "-".join([architecture, *binding.get_process_triple().split("-")[1:]])


def _target(triple: str) -> Any:
    if triple.startswith(f"{HOST}-"):
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple)


@cache
def _engine() -> Any:
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise DeviceError(
            "The system does not let this process run code that it has compiled, and the cpu device needs that. "
            "Allow it (SELinux: execmem; systemd: MemoryDenyWriteExecute=no), or use --devices reference."
        ) from error
    machine = _target(binding.get_process_triple()).create_target_machine()
    # Code reaches its constants by offsets of 2 GiB at most, and only llvmlite's memory manager keeps the two together.
    # It writes pages first and then makes them executable, never both at once, as macOS demands.
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)


def machine_identity() -> str:
    """What the speed of the kernels depends on, beside the threads."""
    processor = binding.get_host_cpu_name(), os.cpu_count(), binding.get_host_cpu_features().flatten()
    return repr((processor, best_isa(), _SOURCE_DIGEST, llvmlite.__version__))


def _symbol(kernel: Specialised, isa: Isa) -> str:
    """A name that changes with everything that the machine code depends on."""
    body, triple = kernel.kernel.body, triple_for(isa.architecture, sys.platform)
    facts = (_SOURCE_DIGEST, llvmlite.__version__, triple, isa, body.__module__, kernel.fixed)
    return f"{body.__name__}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"


def _source_digest() -> str:
    sources = [*source_files("backends/cpu", "graph"), quants.__file__]
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in sources)).hexdigest()


_SOURCE_DIGEST = _source_digest()  # as imported: the files may be upgraded while a process runs
