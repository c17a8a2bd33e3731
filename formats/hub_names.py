"""The ways to name a model on the hub, and the GGUF file that a tag stands for."""

import re
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote, unquote

from ..errors import ModelFileError
from ..graph.record import record
from .gguf_model import DRAFT_HEAD, SHARD_NAME, gguf_models, shard_names
from .sources import AbsentFileError

MAIN = "main"
_REPO = r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_HOST = r"(?:hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)"
_TAG = r"(?::(?P<tag>[\w.-]+|.+\.gguf))?"
_NAME = re.compile(rf"(?P<host>{_HOST})?{_REPO}(?(host)/?){_TAG}", re.ASCII | re.IGNORECASE)
_LINK = re.compile(
    rf"{_HOST}{_REPO}(?:/(?:tree|blob|resolve)/(?P<revision>\w[\w.-]*))?(?:/(?P<tag>[^?#]+\.gguf))?/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")
_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|B?FP?(?:\d\d|8)|[MN][XV]FP4)\w*)(?=[-./]|$)", re.IGNORECASE)
_PREFERRED = "Q4_K_M Q8_0 Q4_K Q4([_01]{,2}$|K) IQ4 MXFP4 NVFP4 Q5 Q6 Q8 FP?8 B?FP?16 I?Q3 FP?32 I?Q2"
"""Where no tag is given: llama.cpp's two, then the nearest to four bits that lose little."""


@record
class HubName:
    repo: str
    tag: str | None = None
    """A quant type, or a GGUF file."""
    revision: str = MAIN

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo

    def of_file(self, file: str) -> str:
        """The name of another file at the same revision."""
        return (
            f"{self.repo}:{file}" if self.revision == MAIN else f"hf.co/{self.repo}/blob/{self.revision}/{quote(file)}"
        )


def parse_hub_name(name: str) -> HubName | None:
    if match := _NAME.fullmatch(name):
        if not (match["host"] or match["tag"]) and name.lower().endswith(_FILE_SUFFIXES):
            return None  # a mistyped path
        return HubName(match["repo"], None if (match["tag"] or "").lower() == "latest" else match["tag"])
    if match := _LINK.fullmatch(name):
        return HubName(match["repo"], match["tag"] and unquote(match["tag"]), match["revision"] or MAIN)
    return None


def exact_matches(files: Collection[str], tag: str) -> list[str]:
    """A file by its path, else by its name in any folder and letter case; or the models of just that quant type."""
    if not tag.lower().endswith(".gguf"):
        return [name for name in gguf_models(files) if quant_label(name).lower() == tag.lower()]
    if tag in files:
        return [tag]
    return sorted(name for name in files if f"/{name}".lower().endswith(f"/{tag}".lower()))


def choose_gguf(name: HubName, files: Collection[str]) -> tuple[str, bool]:
    """The file, and whether that was a choice."""
    repo, tag, models = name.repo, name.tag, gguf_models(files)
    exact = exact_matches(files, tag) if tag else []
    if not models and not exact:
        raise AbsentFileError(f"{repo} has no GGUF models. Leave out ':{tag}', or name a repository that has them.")
    matches = exact or [each for each in models if not tag or _has_word(each, tag)]
    if not matches:
        is_file = str(tag).lower().endswith(".gguf")
        kind, choices = ("FILE", models) if is_file else ("QUANT", sorted(set(map(quant_label, models))))
        raise AbsentFileError(f"{repo} has no {tag} file. Write {repo}:{kind} with one of: {', '.join(choices)}.")
    file = min(matches, key=lambda each: _rank(each, repo, files))
    peers = [each for each in matches if _rank(each, repo, files)[:3] == _rank(file, repo, files)[:3]]
    if not all(_own_words(file, repo) <= _own_words(each, repo) for each in peers):  # other models, not other copies
        raise ModelFileError(
            f"{repo} has several {tag or 'GGUF'} files. Write {repo}:FILE with one of: {', '.join(peers)}."
        )
    if missing := _missing_shards(file, files):
        raise AbsentFileError(f"{missing[0]} is missing from {repo}. Choose another quant type or repository.")
    return file, len(matches) > 1 or (tag is not None and not exact)


def shortest_name(repo: str, file: str | None, revisions: Collection[Collection[str]]) -> str:
    """A GGUF file's name: its quant type, if that leads to it in every revision's files. None is the checkpoint."""
    if file is None:
        return repo
    by_quant = HubName(repo, label := quant_label(file))
    with suppress(ModelFileError):
        matching = [(files, found) for files in revisions if (found := exact_matches(files, label))]
        if {found[0] if len(found) == 1 else choose_gguf(by_quant, files)[0] for files, found in matching} == {file}:
            return str(by_quant)
    return str(HubName(repo, file))


def _rank(file: str, repo: str, files: Collection[str]) -> tuple[int | str, ...]:
    """The least is the best: a complete model, of a preferred type, named as its repository, in one piece."""
    label = quant_label(file).upper().removeprefix("UD-")
    preference = next(place for place, start in enumerate([*_PREFERRED.split(), ""]) if re.match(start, label))
    return (
        bool(_missing_shards(file, files)),
        bool(DRAFT_HEAD.search(file) or re.search(r"(?i)(^|[-._/])(lora|adapter|draft|vocab)[-._/]", file)),
        preference,
        len(_own_words(file, repo)),
        not label.endswith("_M"),
        len(shard_names(file)),
        len(file),
        file,
    )


def _missing_shards(file: str, files: Collection[str]) -> list[str]:
    return [name for name in shard_names(file) if name not in files]


def _has_word(file: str, word: str) -> bool:
    """F16 is no word of BF16, nor Q4_K of Q4_K_M."""
    return bool(re.search(rf"(^|[-._/]){re.escape(word)}[-./]", file, re.IGNORECASE))


def _own_words(file: str, repo: str) -> set[str]:
    """What sets the file apart, besides its quant type."""
    return _words(_QUANT.sub("", _stem(file))) - _words(repo)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def _stem(file: str) -> str:
    return shard["stem"] if (shard := SHARD_NAME.fullmatch(file)) else file.rpartition(".")[0]


def quant_label(file: str) -> str:
    """`Q4_K_M` for `Model-Q4_K_M-00001-of-00002.gguf`. A name without a quant type is its own label."""
    labels: list[str] = _QUANT.findall(_stem(file))
    return labels[-1] if labels else file.rpartition("/")[2]
