"""The processes that the driver starts: `facts`, `build` or a stage's name, and the setting."""

import json
import os
import sys

from ..processes import BenchmarkError
from . import worker
from .setting import UNTESTED, Setting

if __name__ == "__main__":
    job, setting = sys.argv[1], Setting.from_json(sys.argv[2])
    try:
        if job == UNTESTED or (job != "facts" and setting.facts.get(UNTESTED)):
            from seamline.backends.cuda import self_test

            self_test.plain_families = lambda open_card, product: {}
        if job in ("facts", UNTESTED):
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
