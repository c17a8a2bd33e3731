"""A model whose weights spell out scripts. After `:` it thinks and calls tools; after `;` it is amid its thinking."""

import itertools

import numpy as np
from gguf import GGUFWriter, TokenType
from tiny_gguf import write_tiny
from tokenizers.pre_tokenizers import ByteLevel

CALLS = [
    *("<thi", "nk>", "Two cities.", "</think>", "I will look.", "\n<tool_"),
    *("call>", '\n{"name": "weather", ', '"arguments": {"city": "Oslo"}}\n</tool', "_call>", "\n<tool_call>\n"),
    *('{"name": "weather", "arguments": {"city": "Tromsø"}}', "\n</tool_call>"),
]
FAULT = ["All is ", "well until"]
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}[{{ m.role }}]{{ (m.content or "").split("</think>")[-1] }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{% endfor %}[assistant]:"""


def write_scripted(folder, more=None, template=TEMPLATE, controls=()):
    """The model and its tokenizer. Each token of a script has an embedding that the head maps to the next token.

    `more` maps further characters to what the model says after them. No piece may stand twice.
    """
    more = more or {}
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    pieces = [*CALLS, *FAULT, *itertools.chain(*more.values())]
    tokens = [*sorted(ByteLevel.alphabet()), *(spell(piece)[0][0] for piece in pieces), "<|endoftext|>"]
    first_fault, end = 256 + len(CALLS), len(tokens) - 1
    scripts = [[tokens.index(":"), *range(256, first_fault), end], [tokens.index("!"), first_fault, first_fault + 1]]
    scripts.append([tokens.index(";"), 256 + CALLS.index("Two cities.")])
    scripts += [[tokens.index(cue), *(256 + pieces.index(piece) for piece in said), end] for cue, said in more.items()]
    steps = [step for script in scripts for step in itertools.pairwise(script)]

    def edit(name, array):
        array[:] = "norm" in name
        for state, (token, following) in enumerate(steps):
            if name in ("token_embd.weight", "output.weight"):
                array[token if name == "token_embd.weight" else following, state] = 10
        if name == "token_embd.weight":
            array[first_fault + 1] = np.nan

    writer = GGUFWriter(folder / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "th"])
    writer.add_token_types(
        [TokenType.CONTROL if each in (*controls, tokens[end]) else TokenType.NORMAL for each in (*tokens, "th")]
    )
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(end)
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return write_tiny(folder / "scripted.gguf", edit=edit), folder / "vocabulary.gguf"
