import re

import pytest

from seamline.report.summary import in_mebibytes, size, spans
from seamline.report.table import plan_table


def section(plan, heading):
    """Its first line, and its rows by column."""
    text = next(part for part in plan_table(plan, "m.gguf").split("\n\n") if part.startswith(heading))
    first, names, *rows = (re.split("  +", line.strip()) for line in text.split("\n"))
    return first[0], [dict(zip(names, row, strict=True)) for row in rows]


def test_memory_rows_are_the_plans_sizes_and_add_up(any_plan):
    _, rows = section(any_plan, "Memory")
    for row, device in zip(rows, any_plan.to_dict()["devices"], strict=True):
        assert (row.pop("Device"), int(row.pop("Layers").split()[0])) == (device["name"], device["layers"])
        if device["budget"] is None:
            assert (row.pop("Free"), row.pop("Budget")) == ("-", "-")
        else:
            device["free"] = device["budget"] - sum(device[k] for k in ("weights", "cache", "compute", "reserve"))
        for name, cell in row.items():
            assert float(cell.replace(",", "").replace("<0.1", "0")) == pytest.approx(
                device[name.lower()] / 2**20, abs=0.051
            )


def test_split_rows_account_for_every_split_and_node(any_plan):
    for name, phase in any_plan.to_dict()["phases"].items():
        title, rows = section(any_plan, name.title())
        assert title.startswith(f"{name.title()}: {len(phase['splits'])} split") and len(rows) <= 12
        assert sum(int(row.get("Splits", "1").split()[0]) for row in rows) == len(phase["splits"])
        assert sum(int(row["Nodes"]) for row in rows) == phase["nodes"]
        assert {(r["Device"], r["Reason"]) for r in rows} == {(s["device"], s["reason"]) for s in phase["splits"]}


def test_choices_and_warnings_are_listed(any_plan):
    lines = plan_table(any_plan, "m.gguf").split("\n")
    listed = [line[4:] for line in lines if line.startswith("  - ")]
    assert listed == [*any_plan.choices, *any_plan.hints, *any_plan.warnings]


def test_layers_are_named_by_range(planned):
    _, rows = section(planned("two cards"), "Memory")
    assert [row["Layers"] for row in rows] == ["7 (2-8)", "7 (9-15)", "2 (0-1, head)"]


def test_streamed_weights_stand_apart_from_values(planned):
    title, (_, card) = section(planned("input on the host"), "Prefill")
    assert (card["Values in"], "Weights in" in card) == ("1.0 MiB", False)  # 512 tokens of 512 floats
    assert title == "Prefill: 2 splits; up to 1.0 MiB of values cross in a step"

    plan = planned("streaming")
    _, rows = section(plan, "Prefill")
    (streamed,) = (row["Weights in"] for row in rows if row["Device"] == "cuda:0")
    assert f"prefill streams up to {streamed} of weights through cuda:0" in plan.choices


def test_a_model_on_the_host_is_not_explained_by_its_input(planned):
    _, (row,) = section(planned("host"), "Decode")
    assert row["Layers"] == "0-15" and "input" not in row["Reason"]


def test_small_figures():
    assert spans([0, 1, 2, 5, 7, 8]) == "0-2, 5, 7-8"
    assert [size(n) for n in (1023, 1536, 3 << 30)] == ["1023 B", "1.5 KiB", "3,072.0 MiB"]
    assert [in_mebibytes(n) for n in (None, 0, 1, -1, -3 << 19)] == ["-", "0", "<0.1", "-0.1", "-1.5"]
