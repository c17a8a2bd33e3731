"""The slots of a model's recurrent state: which one each sequence is in, and which the next step will fill."""

from collections.abc import Container

from ...graph.state_ops import FROM_ZERO, NO_SLOT


class StatePool:
    """Serves every layer. A slot is free unless it is named here or by a snapshot, so none can leak."""

    def __init__(self, slots: int, sequences: int) -> None:
        self.slots = slots
        self.current = [FROM_ZERO] * sequences
        self.stores: list[dict[int, int]] = [{} for _ in range(sequences)]
        """For the coming step: a slot for each length at which the state is wanted."""
        self.earlier: list[dict[int, int]] = [{} for _ in range(sequences)]
        """The lengths to which a sequence may be cut back, with their slots."""

    def held(self) -> list[int]:
        return self.current + [slot for each in (*self.stores, *self.earlier) for slot in each.values()]

    def free_slot(self, snapshots: Container[int]) -> int | None:
        """The lowest, so that memory is committed only as far as the pool has ever filled."""
        held = set(self.held())
        return next((slot for slot in range(self.slots) if slot not in held and slot not in snapshots), None)

    def is_alone(self, sequence: int) -> bool:
        """Whether the sequence may overwrite its slot, if no snapshot is there."""
        return self.current[sequence] != FROM_ZERO and self.held().count(self.current[sequence]) == 1

    def is_intact(self, sequence: int) -> bool:
        """Not if a step that works in place was begun and never recorded."""
        return self.current[sequence] not in self.stores[sequence].values()

    def addressing(self, sequence: int, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The slot that each token loads, and the one that it stores."""
        stores = self.stores[sequence]
        loads = [self.current[sequence], *[NO_SLOT] * (stop - start - 1)]
        return loads, [stores.get(length, NO_SLOT) for length in range(start + 1, stop + 1)]

    def move_to(self, sequence: int, slot: int) -> None:
        self.current[sequence], self.stores[sequence], self.earlier[sequence] = slot, {}, {}
