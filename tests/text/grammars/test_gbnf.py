from functools import cache

import pytest
from chat_support import babble
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import CONTROL, NORMAL, SMOLLM2, USER_DEFINED, byte_tokenizer, hub_tokenizer

from seamline.benchmarks import llama_cpp
from seamline.errors import OptionError
from seamline.text import Sampling
from seamline.text.chat.turn import grammar_of

END, SEPARATOR, THINK = 256, 257, 258
LONG_TOKENS = ["aa", "ab", "ba", "aba", "bĊ", "ĊĊ"]  # Ċ is a line break
MARKERS = {"<|im_end|>": CONTROL, "<|sep|>": CONTROL, "<think>": USER_DEFINED} | dict.fromkeys(LONG_TOKENS, NORMAL)
TOKENIZER = byte_tokenizer(MARKERS)


def accepts(grammar, ids, tokenizer=TOKENIZER):
    lark = grammar_of(tokenizer, Sampling(grammar=grammar))
    constraint = tokenizer._grammars.start(lark, tokenizer.vocab_size, is_json=False)
    for token in ids:
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return constraint.allowed()[min(tokenizer.end_ids)]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= (num "\\n")+\nnum ::= [0-9]+ ws\nws ::= [ \\t\\n]*', ["12\n", "1 \n\n2\n"], ["12", "12\n "]),
        ('root ::= [0-9]+ "0"', ["10", "100"], ["0", "101"]),
        ('root ::= ("x" | "xyz") "y" "w"', ["xyw", "xyzyw"], ["xyzw"]),
        ("root ::= . .", ["\n\r", "é🦙", "\0x"], ["x", "xyz"]),
        ('root ::= start "!"\nstart ::= "x"', ["x!"], ["x"]),
        ('root ::= A a\nA ::= "1"\na ::= "2"', ["12"], ["11", "22"]),
        ('root ::= x-y 1 X-Y x_y\nx-y ::= "1"\n1 ::= "2"\nX-Y ::= "3"\nx_y ::= "4"', ["1234"], ["1231"]),
        ('root ::= "x"\nroot ::= "y"', ["y"], ["x"]),
        ('root ::= "x" root |', ["", "xxx"], ["y"]),
        ('root ::= | "x" ()', ["", "x"], ["xx"]),
        ('root ::= "xy"{2} "z"{0}', ["xyxy"], ["xyy", "xyxyz"]),
        ('root ::= "x"{ 1 , 2 } "y"{2,}', ["xyy", "xxyyy"], ["xy", "xxxyy"]),
        ('root ::= "x"{2}*', ["", "xxxx"], ["xxx"]),
        (r'root ::= "\x41\u00e9\U0001F999\t\"\\\[\]"', ['Aé🦙\t"\\[]'], ["A"]),
        (r"root ::= [-+] [x-] [\]/] [$^&&~~] [[:]", ["--]^[", "+x/&:"], [",-]^["]),
        (r"root ::= [^x-z\n]", ["é", "^"], ["y", "\n"]),
        ('# ::= x\nroot ::= ( # one\n "#" |\n "y" ) |\n "z" # last', ["#", "y", "z"], [""]),
        ('\ufeffroot ::=\r\n x\r\n\r\nx ::= "x"\r', ["x"], [""]),
        ('root ::= "<|sep|>"', [], ["<|sep|>"]),
        ('root ::= <think> !<|sep|>* <[257]> "x"', ["<think>é<think><|sep|>x"], ["<think><|sep|><|sep|>x"]),
        ('root ::= "<think>" [x-z]', ["<think>x"], ["x"]),
        ('root ::= "(" root ")" | [x]{0,1500}', ["((xx))", "x" * 1500], ["x" * 1501, "(x"]),
    ],
)
def test_a_grammar_means_what_it_means_to_llama_cpp(grammar, good, bad):
    found = [text for text in good + bad if accepts(grammar, TOKENIZER.encode(text, special=True))]
    assert found == good


def test_a_reply_ends_where_white_space_could_also_go_on():
    sampling = Sampling(grammar='root ::= (num "\\n")+\nnum ::= [0-9]+ ws\nws ::= [ \\t\\n]*')
    assert TOKENIZER.decode(babble(TOKENIZER, sampling, wish=TOKENIZER.encode("12\n"))) == "12\n"


def test_a_long_text_without_a_choice_is_written_whole():
    text = "aé b🦙" * 80
    assert TOKENIZER.decode(babble(TOKENIZER, Sampling(grammar=f'root ::= "{text}"'), limit=999)) == text


@pytest.mark.parametrize("body", ['[^!] root | "!"', "([^!] root)?", '"!" | . ("?" | root)'])
def test_a_rule_that_calls_itself_last_may_do_so_for_long(body):
    assert accepts(f"root ::= {body}", TOKENIZER.encode("x" * 20_000 + "!" * body.count('"!"')))


@pytest.mark.parametrize(
    ("grammar", "fault"),
    [
        ('start ::= "x"', "`root` is not defined"),
        ('root ::= "x"\nother ::= absent', "`absent` is not defined"),
        ('root ::= "x"\n\nx ::= "y', "line 3 needs"),
        (r"root ::= [\d]", "a known escape"),
        ('root ::= * "x"', "the end of the line"),
        ('root ::= "x"{3,2}', "more repetitions"),
        ("root ::= <absent>", "not one token"),
        ("root ::= <[9-3]>", "ends before it begins"),
        ("root ::= root", "cannot be used"),
        ("root ::= [z-a]", "cannot be used"),
    ],
)
def test_a_bad_grammar_is_refused(grammar, fault):
    with pytest.raises(OptionError, match=fault):
        grammar_of(TOKENIZER, Sampling(grammar=grammar))


@given(st.text('()[]{}|*+?.^"\\<>!#,-012 \nxé', max_size=12))
def test_any_text_is_a_grammar_or_is_refused(body):
    try:
        assert grammar_of(TOKENIZER, Sampling(grammar=f"root ::= {body}"))
    except OptionError as error:
        assert "grammar" in str(error)


RULES, ALPHABET, LONGEST = ("root", "start", "A", "a"), "ab\né", 4
CLASSES = {".": ALPHABET, "[ab]": "ab", "[^a]": "b\né", r"[\n-a]": "a\n", r"[b-\u00e9]": "bé"}
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, LONGEST)}
expressions = st.recursive(
    st.tuples(st.just("text"), st.text(ALPHABET, max_size=3))
    | st.tuples(st.just("class"), st.sampled_from(list(CLASSES)))
    | st.tuples(st.just("rule"), st.sampled_from(RULES)),
    lambda inner: (
        st.tuples(st.sampled_from([" ", " ", " | "]), inner, inner) | st.tuples(st.sampled_from(list(COUNTS)), inner)
    ),
    max_leaves=6,
)


def spelled(expression):
    match expression:
        case "text", text:
            return '"' + text.replace("\n", r"\n") + '"'
        case "class" | "rule", text:
            return text
        case joint, first, second:
            return f"({spelled(first)}{joint}{spelled(second)})"
        case count, inner:
            return spelled(inner) + count


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def texts_of(expression, rules):
    """By the definition of each construct: all its texts up to the longest."""
    match expression:
        case "text", text:
            return {text}
        case "class", name:
            return set(CLASSES[name])
        case "rule", name:
            return rules[name]
        case joint, first, second:
            return (joined if joint == " " else set.union)(texts_of(first, rules), texts_of(second, rules))
        case count, inner:
            powers, once = [{""}], texts_of(inner, rules)
            for _ in range(COUNTS[count][1]):
                powers.append(joined(powers[-1], once))
            return set().union(*powers[COUNTS[count][0] :])


@cache
def pieces():
    """Every way to write a character of the alphabet, or several at once."""
    single = [(text, TOKENIZER.encode(text)) for text in ALPHABET]
    return single + [(TOKENIZER.decode([token]), [token]) for token in range(THINK + 1, TOKENIZER.vocab_size)]


def spoken(matcher, text=""):
    """The texts that the matcher lets a model write and end."""
    if matcher.is_accepting():
        yield text
    for piece, ids in pieces():
        if len(text + piece) <= LONGEST and matcher.validate_tokens(ids) == len(ids):
            after = matcher.deep_copy()
            after.consume_tokens(ids)
            yield from spoken(after, text + piece)


@settings(max_examples=max(150, settings().max_examples))
@given(st.tuples(expressions, expressions), st.tuples(*[expressions] * (len(RULES) - 1)))
def test_random_grammars_allow_exactly_the_texts_that_they_define(root, others):
    bodies = dict(zip(RULES, [(" ", *root), *others], strict=True))
    rules = {name: set() for name in RULES}
    while rules != (grown := {name: texts_of(body, rules) for name, body in bodies.items()}):
        rules = grown
    grammar = "\n".join(f"{name} ::= {spelled(body)}" for name, body in bodies.items())
    try:
        matcher = TOKENIZER._grammars._compile(grammar_of(TOKENIZER, Sampling(grammar=grammar)))
    except OptionError:
        matcher = None
    assert (set(spoken(matcher.deep_copy())) if matcher else set()) == rules["root"], grammar


@pytest.mark.programs
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("arithmetic", "(a+12)*b =\nc\n1=2\n"),
        ("c", "int f(int x){while(x<3){x = x+1;}return x;}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n"),
        ("english", "Well, hello there."),
        ("japanese", "日本語 です"),
        ("json", '{"a": [1.5e3, "é\\n", null],\n  "b": {}}'),
        ("json_arr", '[\n{"a": 1},\n2]'),
        ("list", "- one\n- two\n"),
    ],
)
def test_the_grammars_that_come_with_llama_cpp_work(name, text):
    tokenizer, grammar = hub_tokenizer(SMOLLM2), (llama_cpp.source() / "grammars" / f"{name}.gbnf").read_text("utf-8")
    assert accepts(grammar, tokenizer.encode(text), tokenizer)
    assert not accepts(grammar, tokenizer.encode("§" + text), tokenizer)
