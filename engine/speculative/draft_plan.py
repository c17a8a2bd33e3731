"""A draft model as further phases of its target's plan, so that the two share devices, threads and an arena."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from ...errors import OptionError
from ...formats import ModelFile, open_model
from ...graph.node import Graph, Node
from ...graph.ops import Cache, Weight
from ...options import AUTO, MTP, Options
from ...scheduler.plan import Plan
from ...text import Tokenizer, read_tokenizer
from ...text.tokenizer.vocabulary import CONTROL_TYPES, TokenType
from .mtp_weights import has_mtp_block, is_only_mtp_block, mtp_file_beside, suits

DRAFT_KEY = "draft."
"""Before the names of its weights, caches and nodes."""
_THE_TARGETS_OWN = ("draft", "rope_", "yarn_", "lora", "mmproj", "image_")
_NOT_TEXT = {*CONTROL_TYPES, TokenType.UNUSED}


def open_draft(
    target: ModelFile, options: Options, *, download: bool, before_download: Callable[[ModelFile], None]
) -> ModelFile | None:
    def checked(file: ModelFile) -> ModelFile:
        if is_only_mtp_block(file):
            if not suits(file, target):
                raise OptionError(f"{file.name} is the MTP block of another model. Use the one of {target.name}.")
            return replace(file, notes=(*file.notes, f"the MTP block is that of {file.name}"))
        if not options.tokenizer:  # with one, the user has said what the ids mean
            _check_vocabularies(read_tokenizer(target), read_tokenizer(file), file.name)
        return file

    name = mtp_file_beside(target) if options.draft == MTP and not has_mtp_block(target) else options.draft_model
    if not name:
        return None
    return checked(open_model(name, download=download, before_download=lambda file: before_download(checked(file))))


def is_all_on_cpu(plan: Plan) -> bool:
    """Only then does a draft change no bit of the logits."""
    return all(split.device == "cpu" for phase in plan.phases.values() for split in phase.splits)


def limits_of_auto(options: Options, plan: Plan) -> Iterator[str]:
    if options.draft != AUTO:
        return
    if not is_all_on_cpu(plan):
        yield "no drafts, as only on one cpu do they leave every reply the same: --draft lookup asks for them"
    elif plan.batch == 1:
        yield f"no drafts: a batch of {plan.batch} leaves no room for them"
    elif plan.trial.cache_bytes("state"):
        yield "drafts use only the states that snapshots leave free: --draft lookup plans their own"


def draft_options(options: Options, file: ModelFile) -> Options:
    """Those of the target, but for what describes the target's own weights."""
    own = {option.name: None for option in fields(options) if option.name.startswith(_THE_TARGETS_OWN)}
    quantized = any(tensor.type.dtype.quantized for tensor in file.tensors.values())
    return replace(options, **own, quantize=None if quantized else options.quantize)  # type: ignore[arg-type]


def as_draft(graph: Graph) -> Graph:
    """Under names of its own, and without layers, so that all of it goes where the target's output head is."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        op, name = node.op, DRAFT_KEY + node.name if node.inputs else node.name
        if isinstance(op, (Weight, Cache)):
            op, name = replace(op, key=DRAFT_KEY + op.key), DRAFT_KEY + node.name
        new[node] = Node(op, tuple(new[operand] for operand in node.inputs), node.types, name)
    return Graph(tuple(new.values()), {name: new[node] for name, node in graph.outputs.items()})


def _check_vocabularies(target: Tokenizer, draft: Tokenizer, name: str) -> None:
    """Either may have more tokens, and the two may use their control and spare tokens differently."""
    ours, theirs = target._vocabulary, draft._vocabulary
    for token, (one, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
        is_text = one != other and not {ours.types.get(token), theirs.types.get(token)} & _NOT_TEXT
        if is_text and ours.token_bytes(token) != theirs.token_bytes(token):
            raise OptionError(
                f"The draft model {name} has another vocabulary: its token {token} is {other!r}, not {one!r}. "
                "Use a smaller model of the same family, or `--draft lookup`."
            )
