"""What a model can be asked for."""

from dataclasses import dataclass

from ...engine.model import Model
from ..encoding import Json
from ..refusals import ApiError

GENERATION, EMBEDDING, RERANKING = "generation", "embedding", "reranking"
_USES = {
    GENERATION: ("generating text", "/v1/chat/completions"),
    EMBEDDING: ("embeddings", "/v1/embeddings"),
    RERANKING: ("reranking", "/v1/rerank"),
}


@dataclass(frozen=True)
class Abilities:
    purpose: str
    sees: bool
    predicts: bool

    @classmethod
    def of(cls, model: Model) -> "Abilities":
        return cls(model.purpose, model.projector is not None, model.predicts)

    def to_json(self) -> Json:
        return {"purpose": self.purpose, "modalities": {"vision": self.sees, "audio": False}}

    def check(self, name: str, wanted: str, *, is_alone: bool) -> None:
        """A decoder that embeds is loaded again to generate, for which a server of several models has no budget."""
        if wanted != self.purpose and not (wanted == GENERATION and self.predicts and is_alone):
            (use, route), other = _USES[self.purpose], _USES[wanted][0]
            message = f"{name} is a model for {use}, not for {other}. Call {route} with it, or use a model for {other}."
            raise ApiError(400, message, code="model_not_supported", param="model")
