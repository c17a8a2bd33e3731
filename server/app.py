"""The routes."""

from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from ..engine.llm import LLM
from ..engine.local_models.budgets import Planned
from . import metrics
from .answer import IGNORED_HEADER, Answer, Route
from .encoding import Json
from .guard import HEALTH_PATHS, Guard
from .models.memory import memory_json
from .page.routes import add_page
from .protocols.llama_cpp.props import lora_adapters, props
from .protocols.responses.reply import delete_response, stored_response
from .refusals import ApiError
from .routes import OPENAI_PREFIXES, ROUTES, protocol_of
from .shared import Shared


def build_app(shared: Shared, on_loopback: bool) -> FastAPI:
    # FastAPI's own pages load their scripts from the internet, and its redirects trust the Host header.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, settings=shared.settings, on_loopback=on_loopback)
    if origins := shared.settings.cors_origins:  # outside the guard, since a preflight carries no key
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST", "DELETE"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, expose_headers=[IGNORED_HEADER], **allowed)

    if shared.settings.ui:
        add_page(app, shared.settings.body_mib(with_images=False))
    pool = shared.pool

    def add_post(path: str, route: Route[Any]) -> None:
        @app.post(path)
        async def answer() -> Response:
            return Answer(shared, path, route)

    for path, route in ROUTES.items():
        add_post(path, route)

    async def models() -> Json:
        return {"object": "list", "data": [await model(name) for name in pool.residents]}

    async def model(name: str) -> Json:
        if name not in pool.residents:
            if pool.is_alone:
                raise ApiError(404, f"This server has only the model {pool.named(name).name}.", code="model_not_found")
            raise pool.unknown(name)
        shared.check_ready()
        resident = pool.residents[name]
        facts = {"created": shared.created, "owned_by": "seamline", "max_model_len": resident.context}
        facts |= resident.service.abilities.to_json() if resident.service.abilities else {}
        return {"id": name, "object": "model", **facts, "status": {"value": resident.shown_status}}

    async def loaded_or_planned(name: str | None) -> LLM | Planned:
        shared.check_ready()
        resident = pool.named(name)
        return resident.service.llm if resident.status == "loaded" else await pool.planned(resident)

    async def get_response(identity: str, stream: str = "false") -> Response:
        return Response(stored_response(shared.responses, identity, stream), media_type="application/json")

    async def forget_response(identity: str) -> Json:
        return delete_response(shared.responses, identity)

    for prefix in OPENAI_PREFIXES:
        app.add_api_route(f"{prefix}/responses/{{identity}}", get_response)
        app.add_api_route(f"{prefix}/responses/{{identity}}", forget_response, methods=["DELETE"])
        app.add_api_route(f"{prefix}/models", models)
        app.add_api_route(f"{prefix}/models/{{name:path}}", model)

    @app.get("/props")
    async def properties(model: str | None = None) -> Json:
        return props(pool.named(model).service, await loaded_or_planned(model))

    @app.get("/lora-adapters")
    async def adapters(model: str | None = None) -> list[Json]:
        return lora_adapters(await loaded_or_planned(model))

    @app.get("/plan")
    async def plan(model: str | None = None) -> Json:
        # Timing the processor would take memory beyond the budget, and cores from running requests.
        return await shared.in_worker(replace((await loaded_or_planned(model)).plan, may_measure=False).to_dict)

    @app.get("/memory")
    async def memory() -> Json:
        shared.check_ready()
        return memory_json(pool)

    @app.get("/metrics")
    async def counts() -> Response:
        return Response(shared.metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def health() -> Json:
        shared.check_ready()
        return {"status": "ok"}

    for path in HEALTH_PATHS:
        app.add_api_route(path, health, methods=["GET", "HEAD"])

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return protocol_of(request.scope["path"]).refusal(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        public = [route for route in app.routes if isinstance(route, APIRoute) and route.include_in_schema]
        routes = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in public)
        message = f"There is no route {request.method} {request.scope['path'][:100]}. There are: {routes}."
        response = await refuse(request, ApiError(error.status_code, message, code="unknown_url"))
        response.headers.update(error.headers or {})
        return response

    return app
