"""/props, /lora-adapters and /apply-template"""

from ....engine.chat_turn import SAMPLING_KEYWORDS, Sampling
from ....engine.cluster.identity import version
from ....engine.llm import LLM, sampling_for
from ....engine.local_models.budgets import Planned
from ....engine.model import Model
from ...encoding import Json
from ...fields.schemas import ChatFields
from ...models.abilities import Abilities
from ...service import Service
from ...settings import public_name
from ..turns import chat_turn

_RANDOM_SEED = (1 << 32) - 1


def props(service: Service, llm: LLM | Planned) -> Json:
    """`model_path` is the model's name, since its folders are not for clients to know."""
    given = service.entry.sampling
    sampling = sampling_for(llm, given) if isinstance(llm, LLM) else llm.sampling(given)
    defaults = {"n_ctx": llm.plan.context, "params": generation_settings(sampling)}
    named = llm.tokenizer._named_tokens
    return {
        "default_generation_settings": defaults,
        "total_slots": service.entry.options.parallel,
        "model_alias": service.name,
        "model_path": service.name,
        "chat_template": llm.tokenizer.chat_template or "",
        "bos_token": named.get("bos_token", ""),
        "eos_token": named.get("eos_token", ""),
        **Abilities.of(_model(llm)).to_json(),
        "build_info": f"seamline {version()}",
        "is_sleeping": not isinstance(llm, LLM),
    }


def lora_adapters(llm: LLM | Planned) -> list[Json]:
    """With the scales that a request gets unless it chooses."""
    adapters = _model(llm).adapters
    scaled = zip(adapters.paths, adapters.scales, strict=True) if adapters else ()
    return [{"id": index, "path": public_name(path), "scale": scale} for index, (path, scale) in enumerate(scaled)]


def _model(llm: LLM | Planned) -> Model:
    return llm._session.model if isinstance(llm, LLM) else llm.model


def generation_settings(sampling: Sampling) -> Json:
    settings = {
        name: getattr(sampling, name) for name in SAMPLING_KEYWORDS if name not in ("logit_bias", "json_schema")
    }
    longest, seed = -1 if sampling.max_tokens is None else sampling.max_tokens, sampling.seed
    spelled = {"max_tokens": longest, "n_predict": longest, "seed": _RANDOM_SEED if seed is None else seed}
    return settings | spelled | {"grammar": sampling.grammar or ""}


def apply_template(service: Service, fields: ChatFields) -> Json:
    """Without a start token that /completion would add."""
    tokenizer, text = service.llm.tokenizer, chat_turn(service, fields, must_fit=False).text()
    return {"prompt": text.removeprefix(tokenizer._named_tokens["bos_token"]) if tokenizer.adds_bos else text}
