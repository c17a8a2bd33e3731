"""The routes that take a body."""

from typing import Any

from .answer import Route
from .fields.schemas import ChatFields, CompletionFields, DetokenizeFields, TokenizeFields
from .models.abilities import EMBEDDING, RERANKING
from .protocol import OPENAI, Protocol
from .protocols.chat import chat_job
from .protocols.completions import completion_job
from .protocols.embeddings import EmbeddingFields, RerankFields, embeddings, rerank
from .protocols.llama_cpp import completion as native
from .protocols.llama_cpp.fields import InfillFields, PromptFields
from .protocols.llama_cpp.props import apply_template
from .protocols.llama_cpp.tokens import detokenize, tokenize
from .protocols.messages.reply import ANTHROPIC, count_tokens, message_job
from .protocols.messages.request import MessagesFields
from .protocols.responses.reply import RESPONSES, input_tokens, response_job
from .protocols.responses.request import ResponseFields

_OPENAI_ROUTES: dict[str, Route[Any]] = {
    "/chat/completions": Route(ChatFields, chat_job),
    "/completions": Route(CompletionFields, completion_job),
    "/responses": Route(ResponseFields, response_job, RESPONSES),
    "/responses/input_tokens": Route(ResponseFields, input_tokens, RESPONSES, may_stream=False),
    "/embeddings": Route(EmbeddingFields, embeddings, purpose=EMBEDDING),
    "/rerank": Route(RerankFields, rerank, purpose=RERANKING),
    "/reranking": Route(RerankFields, rerank, purpose=RERANKING),
}
OPENAI_PREFIXES = ("/v1", "")

ROUTES: dict[str, Route[Any]] = {
    **{prefix + path: route for prefix in OPENAI_PREFIXES for path, route in _OPENAI_ROUTES.items()},
    "/v1/messages": Route(MessagesFields, message_job, ANTHROPIC),
    "/v1/messages/count_tokens": Route(MessagesFields, count_tokens, ANTHROPIC, may_stream=False),
    "/completion": Route(PromptFields, native.completion_job, native.LLAMA_CPP),
    "/infill": Route(InfillFields, native.infill_job, native.LLAMA_CPP),
    "/apply-template": Route(ChatFields, apply_template, may_stream=False),
    "/tokenize": Route(TokenizeFields, tokenize, purpose=None),
    "/detokenize": Route(DetokenizeFields, detokenize, purpose=None),
}


def protocol_of(path: str) -> Protocol:
    """That of the route at this path or above it, so that even a wrong path gets an error that its client can read."""
    return next((route.protocol for known, route in ROUTES.items() if f"{path}/".startswith(f"{known}/")), OPENAI)
