"""Chooses the parts of a grammar that llguidance may match as regular expressions.

Its lexer is many times faster than its parser, but is greedy and never goes back: a lexeme that can take the next byte
does, even if the text is valid only where some lexeme ends before that byte. GBNF has no such rule. So lexemes begin as
large as they can be, and each that might take a byte from what follows is split. Single characters are always safe.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import count, pairwise

from .gbnf import Character, Choice, Node, Repeat, Token

_MAX_HEIGHT = 64  # llguidance compiles a regular expression by recursion
_MAX_STEPS = 400_000
_TOKEN_BYTE = 0xFF  # in no UTF-8 text


class _TooLargeError(Exception):
    pass


def choose_lexemes(root: Node) -> set[Node]:
    """The nodes to match whole. The parser gets the others."""
    nodes = _reachable(root)
    singles: set[Node] = {node for node in nodes if isinstance(node, Character | Token)}
    regular: set[Node] = set()
    for _ in range(_MAX_HEIGHT):
        nodes -= (found := {node for node in nodes if regular.issuperset(node.parts) and not isinstance(node, Token)})
        regular |= found
    lexemes, steps_left = regular | singles, _MAX_STEPS
    try:
        while root not in lexemes:
            automaton = _Automaton(root, lexemes, steps_left)
            if not (greedy := automaton.greedy_lexemes()):
                break
            lexemes, steps_left = lexemes - greedy, automaton.steps_left
    except _TooLargeError:
        return singles
    return lexemes


def _reachable(root: Node) -> set[Node]:
    nodes, pending = {root}, [root]
    while pending:
        found = set(pending.pop().parts) - nodes
        nodes |= found
        pending += found
    return nodes


class _Automaton:
    """It accepts at least the grammar's texts: a rule may return to any of its users, and repetitions are not counted.

    A character is known by its first byte, since that is where the lexer decides.
    """

    def __init__(self, root: Node, lexemes: set[Node], steps_left: int) -> None:
        self.steps_left, self._states = steps_left, count()
        self._links: defaultdict[int, list[int]] = defaultdict(list)
        self._reads: dict[int, tuple[frozenset[int], int, Node | None]] = {}
        """For a state that reads: the bytes, the state after them, and the lexeme that it is part of."""
        self._lexeme_ends: set[int] = set()
        self._start, end = next(self._states), next(self._states)
        shared: dict[Node, tuple[int, int]] = {}
        first_bytes = cache(_first_bytes)
        pending: list[tuple[Node, int, int, Node | None]] = [(root, self._start, end, None)]
        while pending:
            self._spend(1)
            node, before, after, lexeme = pending.pop()
            first, last = shared[node] if not lexeme and node in shared else self._new_states(2)
            self._links[before].append(first)
            self._links[last].append(after)
            if not lexeme and node in lexemes:
                lexeme = node
                self._lexeme_ends.add(last)
            elif not lexeme:
                if node in shared:
                    continue
                shared[node] = first, last
            if isinstance(node, Character | Token):
                self._reads[first] = first_bytes(node), last, lexeme
            else:
                pending += [(*each, lexeme) for each in self._connect(node, first, last)]

    def _connect(self, node: Node, first: int, last: int) -> Iterable[tuple[Node, int, int]]:
        """Each part, with the states before and after it."""
        if isinstance(node, Choice):
            return [(part, first, last) for part in node.parts]
        joints = self._new_states(len(node.parts) + 1)
        self._links[first].append(joints[0])
        self._links[joints[-1]].append(last)
        if isinstance(node, Repeat) and node.least == 0:
            self._links[first].append(last)
        if isinstance(node, Repeat) and node.most not in (0, 1):
            self._links[joints[-1]].append(joints[0])
        return [(part, *ends) for part, ends in zip(node.parts, pairwise(joints), strict=True)]

    def greedy_lexemes(self) -> set[Node]:
        """Those that can go on with a byte that may also follow a lexeme that has just ended."""
        greedy: set[Node] = set()
        pending = [self._readers([self._start], set())[0]]
        seen, moves = set(pending), set[tuple[int, ...]]()
        while pending:
            takers = defaultdict(list)
            for state in pending.pop():
                self._spend(1 + len(self._reads[state][0]) // 8)
                for byte in self._reads[state][0]:
                    takers[byte].append(self._reads[state][1])
            for move in {*map(tuple, takers.values())} - moves:
                moves.add(move)
                inside, ends = self._readers(move, self._lexeme_ends)
                beyond, _ = self._readers(ends, set())
                following = frozenset[int]().union(*(self._reads[state][0] for state in beyond))
                reads = [self._reads[state] for state in inside]
                greedy |= {lexeme for wanted, _, lexeme in reads if lexeme and not following.isdisjoint(wanted)}
                pending += {inside, beyond} - seen
                seen |= {inside, beyond}
        return greedy

    def _readers(self, starts: Iterable[int], stops: set[int]) -> tuple[frozenset[int], set[int]]:
        """The states that may read next, short of `stops`; and the stops that were met."""
        reached = set(starts)
        pending = list(reached)
        while pending:
            if (state := pending.pop()) not in stops:
                pending += (found := set(self._links[state]) - reached)
                reached |= found
        self._spend(len(reached))
        return frozenset(state for state in reached if state in self._reads), reached & stops

    def _new_states(self, number: int) -> list[int]:
        return [next(self._states) for _ in range(number)]

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _TooLargeError


def _first_bytes(node: Character | Token) -> frozenset[int]:
    if isinstance(node, Token):
        return frozenset([_TOKEN_BYTE])
    spans = (range(chr(first).encode()[0], chr(last).encode()[0] + 1) for first, last in node.ranges)
    return frozenset[int]().union(*spans)
