"""The pre-tokenizers that a GGUF with a BPE vocabulary can name: all that llama.cpp knows."""

from dataclasses import replace

from ...formats import record
from .vocabulary import SPACE_MARK
from .words import Step

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGN_RUN = r" ?[^\s\p{L}\p{N}]+"
_SIGNS = rf"{_SIGN_RUN}[\r\n]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_HALVED_SPACES = "".join(rf"\s{{{1 << power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
_LINES = r"[^\n]+|[\n]+"

DIGIT = r"\p{N}"
DIGIT_RUN = r"\p{N}+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
"""1, 234, 567. It looks ahead only once in a run of digits, so that its time is linear."""
_AFTER_THOUSANDS = rf"\P{{N}}*+(?:{_THOUSANDS})?"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?…。，、।۔،)]+"

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ASIAN_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f\u0e80-"
    "\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff"
)
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-"
    "\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _EAST_ASIAN)
_DEEPSEEK_WORDS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_DEEPSEEK_3 = f"{_DEEPSEEK_WORDS}|{_SYMBOLS}|{_SPACES}"
_YOUTU_SCRIPTS = f"[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{_HAN_AND_KANA}"
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2)
_BAILING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}+", signs: str = _SIGNS, spaces: str = _SPACES) -> str:
    return f"{_CONTRACTIONS}|{_LEAD}{letters}|{number}|{signs}|{spaces}"


def _cased_words(number: str, suffix: str = "", signs: str = rf"{_SIGN_RUN}[\r\n/]*") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return f"{words}|{number}|{signs}|{_SPACES}"


def _replacing(pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


@record
class PreTokenizer:
    names: str
    """Values of `tokenizer.ggml.pre`, with spaces between them. The first is the one that we write."""
    patterns: tuple[str, ...]
    """Applied in turn; each cuts out its matches and keeps the stretches between them."""
    whole_words: bool = False
    """A word that is a token skips merging (`ignore_merges`)."""
    adds_bos: bool = False
    needs_bos: bool = False
    """Whatever the file says: early ones say wrongly that it adds none."""
    byte_level: bool = True
    """Otherwise tokens are spelled as text, and a character that is none falls back on byte tokens."""
    normalizers: tuple[Step, ...] = ()
    published: tuple[str, ...] | None = None
    """The patterns in its models' `tokenizer.json`, where they are other ones."""


_ENDING = f"{_CONTRACTIONS}?"
_LLAMA_3 = (_words(_UP_TO_THREE_DIGITS),)
_GPT_4O = (_cased_words(_UP_TO_THREE_DIGITS, _ENDING),)
_KIMI = r"[\p{Han}]+|" + _cased_words(_UP_TO_THREE_DIGITS, _ENDING, _SIGNS).replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_TEKKEN = PreTokenizer("tekken pixtral", (_cased_words(DIGIT),), whole_words=True, adds_bos=True)
_MARKED_SPACES = _replacing(" ", SPACE_MARK)
_GEMMA_4 = PreTokenizer(
    "gemma4 granite-embed-multi-311m", (_LINES,), needs_bos=True, byte_level=False, normalizers=(_MARKED_SPACES,)
)

GUESS = PreTokenizer("default", (r"[\p{P}$+<=>^~|]+", GPT2, DIGIT_RUN, "[0-9][0-9][0-9]"))
PRE_TOKENIZERS = (
    GUESS,
    PreTokenizer(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (GPT2,),
    ),
    PreTokenizer("smollm refact starcoder command-r codeshell exaone minerva-7b mellum2", (DIGIT, GPT2)),
    PreTokenizer("falcon", (r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
    PreTokenizer("chameleon", _CHAMELEON, adds_bos=True),
    PreTokenizer("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    PreTokenizer("viking", (_BLOOM, DIGIT)),
    # Llama 3's pattern and its variants
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        _LLAMA_3,
        whole_words=True,
        adds_bos=True,
    ),
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", _LLAMA_3),
    PreTokenizer("glm4 glm5", _LLAMA_3, whole_words=True),
    PreTokenizer("jais-2", (_words(_UP_TO_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_HALVED_SPACES}"),)),
    PreTokenizer("k2-horizon", (_words(_UP_TO_THREE_DIGITS, r"(?:\p{L}|\p{M}|\u200C|\u200D)+"),)),
    PreTokenizer("minicpm5", (_UP_TO_THREE_DIGITS, _words(DIGIT_RUN)), whole_words=True),
    # Qwen's, with single digits
    PreTokenizer(
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge", (_words(DIGIT),)
    ),
    PreTokenizer("qwen35", (_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    PreTokenizer("seed-coder", (_words(r"\p{N}{1}", signs=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    PreTokenizer("bailingmoe bailingmoe2 llada-moe", (_BAILING,)),
    PreTokenizer("ufakzeka", (_words(DIGIT).removeprefix(f"{_CONTRACTIONS}|"),)),
    PreTokenizer("laguna", (_LINES, _words(DIGIT))),
    PreTokenizer(
        "exaone-moe",
        (_words(DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", rf"{_SIGN_RUN}[\r\n/]?", rf"\s*[\r\n]|{_BLANKS}"),),
    ),
    # Those that cut where the case changes
    _TEKKEN,
    replace(_TEKKEN, names="nemotron-3.5-embed", normalizers=(_replacing("(?<=[\\[<])\u200c", ""),)),
    replace(
        _TEKKEN,
        names="tekken-num3",
        patterns=(_cased_words(_THOUSANDS),),
        published=(_cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),),
    ),
    PreTokenizer("gpt-4o llama4 minimax-m2 kanana2 talkie", _GPT_4O),
    PreTokenizer("kimi-k2", (_KIMI,)),
    PreTokenizer("inkling2 granite-embed-multi-97m", _GPT_4O, whole_words=True),
    PreTokenizer("tiny_aya cohere2moe", (_AFTER_THOUSANDS, *_GPT_4O), published=(r"\d{1,3}(?=(?:\d{3})*\b)", *_GPT_4O)),
    PreTokenizer("youtu", (_YOUTU_SCRIPTS, _cased_words(DIGIT, _ENDING)), whole_words=True),
    PreTokenizer("flint", (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _cased_words("(?!)", _ENDING, _SYMBOLS))),
    # DeepSeek's
    PreTokenizer("deepseek-llm", (*_DEEPSEEK_LLM, DIGIT_RUN), published=(*_DEEPSEEK_LLM, DIGIT)),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, DIGIT)),
    PreTokenizer("deepseek-v3 hunyuan-dense joyai-llm hy_v4", (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)),
    PreTokenizer(
        "spark2_5",
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+|[\r\n]|{_BLANKS}", DIGIT),
    ),
    PreTokenizer("afmoe", (_AFTER_THOUSANDS, f"[{_ASIAN_SCRIPTS}]+", _DEEPSEEK_3)),
    # SuperBPE, whose tokens span words
    PreTokenizer("superbpe", (DIGIT_RUN, r"(?=([0-9]{3})+(?![0-9]))")),
    PreTokenizer("zonos3", (r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    # Those that merge characters, not bytes
    _GEMMA_4,
    replace(_GEMMA_4, names="sarvam-moe domyn-small", needs_bos=False),
    PreTokenizer(
        "mmbert",
        (_LINES, f"{SPACE_MARK}[^{SPACE_MARK}]*"),
        byte_level=False,
        normalizers=(_MARKED_SPACES, _replacing(rf"(?<![^\n])(?=[^\n{SPACE_MARK}])", SPACE_MARK)),
    ),
    PreTokenizer(
        "soprano",
        (DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        byte_level=False,
        normalizers=({"type": "Lowercase"}, _replacing(r"\s+", " ")),
    ),
    PreTokenizer("whitespace", (r"\S+",), byte_level=False),
)
BY_NAME = {name: entry for entry in PRE_TOKENIZERS for name in entry.names.split()}
