"""From a JSON schema or a GBNF grammar to what llguidance enforces."""
