"""Triton's interpreter takes as long for a small tile as for a large one, so most tests give it few, large ones."""

from seamline.backends.cuda.lowering import tuning
from seamline.backends.cuda.lowering.call import power_of_two


def large_tiles(question):
    shape, usual = question.shape, question.usual
    match question.kind:
        case "matvec":
            threads = power_of_two(-(-shape["columns"] // (8 if "f" in shape["types"][:2] else 32)))
            return {"rows": min(power_of_two(shape["rows"]), 256), "threads": min(threads, 64)}
        case "matmul":
            rows = min(max(power_of_two(shape["rows"]), 16), 128)
            return {"tokens": 64, "rows": rows, "depth": 128, "parts": min(usual["parts"], 2)}
        case "attention":
            sharing = min(usual["programs"], 2 * shape["heads"] // shape["group"] * shape["tokens"]) * shape["apart"]
            return {"rows": 16 if shape["apart"] else 128, "cells": 128, "programs": sharing, "alone": 0}
        case "rows":  # small enough to follow another launch
            return {"rows": max(1024 // shape["columns"], 1) if shape["few"] else max(16384 // shape["columns"], 1)}
        case "unpack":
            return {"rows": max(16384 // shape["columns"], 1)}
        case "convolution":
            return {"rows": 32, "columns": min(power_of_two(shape["channels"]), 1024)}
    return {
        "within": {"rows": 128, "cells": 128},
        "unfused attention": {"cells": 128},
        "recurrence": {"shares": 2, "columns": 128},
        "followers": {},
        "overlap": {},
        "repack": {"blocks": 1024, "width": 128},
        "top_k": {"rows": 16},
    }[question.kind]


def use(monkeypatch, tiles):
    """For the cards that are opened from now on."""
    monkeypatch.setattr(tuning, "from_table", tiles)
