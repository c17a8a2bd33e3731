"""Runs op cases from the PTX that a card would be given: from_ptx.py CAPABILITY REGEX.

It prints, as JSON, what went wrong in each case, and the instructions that were executed.
"""

import json
import re
import sys
import traceback

import torch
from ahead_of_time import pretend
from cuda_cases import CASES, check_on
from guarded_interpreter import flattened
from ptx_machine import Machine

from seamline.backends.cuda.hardware import Interpreter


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


def fault_of(case):
    try:
        check_on("cuda:0", case)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


if __name__ == "__main__":
    pretend(int(sys.argv[1]), hardware := PtxHardware())
    faults = {case.name: fault_of(case) for case in CASES if re.search(sys.argv[2], case.name)}
    print(json.dumps({"faults": faults, "executed": sorted(hardware.executed)}))
