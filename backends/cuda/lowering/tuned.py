"""The tiles that timing chose, by capability and `Question.key`. The GPU check's tile search writes this file."""

TUNED: dict[int, dict[str, dict[str, int | str]]] = {}
