"""The processes that the driver starts: `facts`, `build` or a stage's name, and the setting."""

import json
import os
import sys

from ..processes import BenchmarkError
from . import worker
from .setting import Setting

if __name__ == "__main__":
    job, setting = sys.argv[1], Setting.from_json(sys.argv[2])
    try:
        if job == "facts":
            from .card import facts

            print(json.dumps(facts()))
        elif job == "build":
            from .llama_build import build

            os.nice(19)
            build(setting)
        else:
            worker.main(job, setting)
    except (BenchmarkError, worker.NotApplicableError) as error:
        sys.exit(str(error))
