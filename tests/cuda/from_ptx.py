"""Runs op cases from the PTX that a card would be given: from_ptx.py CAPABILITY REGEX.

The names `tile-KIND-N` stand for the tiles of real models, and `self-test-FAMILY` for a card's own test.
It prints, as JSON, what went wrong in each case, and the instructions that were executed.
"""

import json
import re
import sys
import traceback
from functools import partial

import torch
from ahead_of_time import pretend
from cuda_cases import CASES, check_on
from guarded_interpreter import flattened
from ptx_machine import Machine
from real_tiles import asked_of_real_models, check_tile

from seamline.backends.cuda import self_test
from seamline.backends.cuda.hardware import Interpreter
from seamline.backends.cuda.samples import SAMPLES
from seamline.backends.devices import open_devices


class PtxHardware(Interpreter):
    interpreted = False

    def __init__(self):
        super().__init__()
        self.executed = set()

    def launch(self, kernel, grid, arguments):
        compiled = kernel.warmup(grid=grid, **arguments)
        given = flattened(arguments[name] for name, kind in compiled.src.signature.items() if kind != "constexpr")
        spans = [(value.data_ptr(), value.nbytes) for value in given if isinstance(value, torch.Tensor)]
        parameters = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in given]
        threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        machine = Machine(compiled.asm["ptx"], grid, threads, shared, parameters, spans)
        machine.run()
        self.executed |= machine.executed


def fault_of(check):
    try:
        return check()
    except Exception:
        return traceback.format_exc(limit=-3)


def checks(capability):
    yield from ((case.name, lambda case=case: check_on("cuda:0", case) and None) for case in CASES)
    for family in SAMPLES:
        yield f"self-test-{family}", lambda family=family: self_test.fault_of(family, open_devices("cuda:0")[0])
    for number, question in enumerate(asked_of_real_models(capability) if "tile-" in sys.argv[2] else ()):
        yield f"tile-{question.kind}-{number}", partial(check_tile, question)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), hardware := PtxHardware())
    faults = {name: fault_of(check) for name, check in checks(int(sys.argv[1])) if re.search(sys.argv[2], name)}
    print(json.dumps({"faults": faults, "executed": sorted(hardware.executed)}))
