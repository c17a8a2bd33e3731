"""Run by torchrun: loads each case of a JSON file over the ranks. Rank 0 saves what it saw beside that file."""

import json
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import seamline
from seamline.scheduler.rank_runner import FrontRunner


def observe(llm, case):
    """The same calls are made in one process, for comparison."""
    replies = llm.generate_many(case["prompts"], max_tokens=case["reply"], temperature=0, ignore_eos=True)
    return llm.logits(case["tokens"]), [reply.tokens for reply in replies]


def count_steps_in_flight(seen):
    submit = FrontRunner.submit

    def counting(runner, inputs, sizes):
        step = submit(runner, inputs, sizes)
        seen.append((runner._name, len(step.pipeline.steps)))
        return step

    FrontRunner.submit = counting


def main(cases_file):
    rank, seen = int(os.environ["RANK"]), []
    count_steps_in_flight(seen)
    warnings.simplefilter("ignore", seamline.SeamlineWarning)
    for name, case in json.loads(cases_file.read_text()).items():
        seen.clear()
        os.environ["SEAMLINE_CPU_ISA"] = case["isas"][rank]
        with (
            suppress(SystemExit),
            seamline.load(case["model"], **case["options"], threads=case["threads"][rank]) as llm,
        ):
            logits, replies = observe(llm, case)
            most = {phase: max(count for each, count in seen if each == phase) for phase, _ in seen}
            facts = {"plan": llm.plan.to_dict(), "memory": llm.memory(), "replies": replies, "in_flight": most}
            facts["card_links"] = list(llm._session.loaded._relay._links)
            again = llm.generate(case["prompts"][-1], max_tokens=case["reply"], temperature=0, ignore_eos=True)
            facts["repeated"] = {"cached": again.cached_tokens, "tokens": again.tokens}  # from a copy of its page
            try:
                llm.read(case["tokens"][:2], "output_norm")
            except seamline.SeamlineError as error:
                facts["read"] = repr(error)
            np.save(cases_file.with_name(f"{name}.npy"), logits)
            cases_file.with_name(f"{name}.json").write_text(json.dumps(facts))
    if rank == 0:
        try:
            seamline.plan(case["model"])
        except seamline.DeviceError as error:
            print(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
