"""Tool calls and structured replies: their forms, parser and grammars."""
