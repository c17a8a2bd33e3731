"""Spells a GBNF grammar in llguidance's Lark dialect, with the same language."""

from functools import partial

from ..tokenizer.tokenizer import Tokenizer
from .gbnf import Character, Choice, Node, Repeat, Token, read_gbnf
from .lexemes import choose_lexemes

_NOTHING = r"/[^\s\S]/"


def lark_from_gbnf(grammar: str, tokenizer: Tokenizer) -> str:
    root = read_gbnf(grammar, partial(tokenizer.encode, special=True), tokenizer.vocab_size)
    lexemes = choose_lexemes(root)
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def spell(node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Character | Token):
            return _single(node)
        key = node, in_lexeme or node in lexemes
        if key not in names:
            names[key] = f"{'LEXEME' if key[1] else 'rule'}_{len(names)}"  # Lark tells them apart by their case
            pending.append(key)
        return names[key]

    lines = [f"start: {spell(root, False)}"]
    for node, is_lexeme in pending:
        lines.append(f"{names[node, is_lexeme]}: {_body(node, [spell(part, is_lexeme) for part in node.parts])}")
    return "\n".join(lines)


def _body(node: Node, parts: list[str]) -> str:
    if not parts or (isinstance(node, Repeat) and node.most == 0):
        return '""'
    if isinstance(node, Repeat):
        return f"{parts[0]}{{{node.least},{node.most or ''}}}"
    return (" | " if isinstance(node, Choice) else " ").join(parts)


def _single(node: Character | Token) -> str:
    if not node.ranges:
        return _NOTHING
    if isinstance(node, Token):
        return f"<[{','.join(f'{first}-{last}' for first, last in node.ranges)}]>"
    return "/[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in node.ranges) + "]/"
