"""The HTTP routes, their error responses and their latency metric. The routes' docstrings appear on /docs."""

import time
from collections.abc import Callable
from http import HTTPStatus
from importlib import metadata
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest

from graphsage_dist.errors import Failure, InputError
from graphsage_dist.serving.access import build_error_response, check_request
from graphsage_dist.serving.request_models import EmbeddingRequest, ScoreRequest, SimilarNodesRequest
from graphsage_dist.serving.request_subgraph import NotFoundError
from graphsage_dist.serving.score_route import SCORE_OPENAPI_FIELDS, ScoreHandler
from graphsage_dist.serving.service import ModelService
from graphsage_dist.serving.value_parsing import parse_id


def build_application(service: ModelService, token: str | None) -> Callable[..., Any]:
    """Return the ASGI application that serves `service`. With a `token`, requests must send it as a bearer token."""
    # This only adds the token field to the OpenAPI page. `check_request` verifies the token.
    dependencies = [Depends(HTTPBearer(auto_error=False))] if token else []
    # FastAPIOffline serves the OpenAPI page's script itself. Plain FastAPI loads it from a CDN.
    app = FastAPIOffline(
        title="graphsage-dist", version=metadata.version("graphsage-dist"), redoc_url=None, dependencies=dependencies
    )
    registry = CollectorRegistry()
    _add_routes(app, service, registry)
    _add_error_handlers(app)
    return _wrap_with_middleware(app, token, registry)


def _add_routes(app: FastAPI, service: ModelService, registry: CollectorRegistry) -> None:
    @app.post("/embedding")
    def get_embedding(body: EmbeddingRequest) -> dict[str, Any]:
        """Return the node's published embedding, or for a new node an estimate from its neighbors' embeddings."""
        return service.get_embedding(parse_id("id", body.id), body.type, body.to_transactions())

    @app.post("/similar")
    def find_similar_nodes(body: SimilarNodesRequest) -> dict[str, Any]:
        """Return the nearest nodes by exact cosine similarity."""
        return service.find_similar_nodes(
            parse_id("id", body.id), body.type, body.to_transactions(), body.top, body.among
        )

    score_handler = ScoreHandler(service)

    @app.post("/score", openapi_extra=SCORE_OPENAPI_FIELDS)
    async def compute_score(request: Request) -> Response:
        """Return the calibrated probability of fraud. For a list of requests, return a list in the same order."""
        return Response(await score_handler.answer_request(await request.body()), media_type="application/json")

    @app.post("/explain")
    def explain_score(body: ScoreRequest) -> dict[str, Any]:
        """Return the score, with the edges and columns that contributed most to it."""
        return service.score_subject(*body.to_query(), explain=True)

    @app.get("/health")
    def get_health() -> dict[str, Any]:
        """Return the names of the run and the study that are being served."""
        embedding_service = service.embedding_service
        scoring_service = service.scoring_service
        return {
            "version": embedding_service.run_name if embedding_service else None,
            "study": scoring_service.study_name if scoring_service else None,
            "estimate_cosine": round(embedding_service.estimate_cosine, 3) if embedding_service else None,
        }

    @app.get("/metrics")
    def get_metrics() -> Response:
        """Return the request latencies in the Prometheus text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(Failure)
    def handle_failure(_: Request, error: Failure) -> Response:
        if isinstance(error, NotFoundError):
            return build_error_response(HTTPStatus.NOT_FOUND, str(error))
        if isinstance(error, InputError):
            return build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        return build_error_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        return build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, f"{field_path}: {first_error['msg']}")


def _wrap_with_middleware(app: FastAPI, token: str | None, registry: CollectorRegistry) -> Callable[..., Any]:
    """Return an ASGI application that checks each request before `app` reads its body, and records its latency."""
    latency = Histogram("graphsage_request_seconds", "Time to answer.", ["path", "status"], registry=registry)
    route_paths = {getattr(route, "path", "") for route in app.routes}

    async def handle_request(scope: dict[str, Any], receive: Any, send: Any) -> None:
        start_time = time.perf_counter()
        status = HTTPStatus.INTERNAL_SERVER_ERROR.value  # unless a response is sent

        async def send_and_record_status(message: Any) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            rejection = check_request(Request(scope), token)
            responder = app if rejection is None else rejection
            await responder(scope, receive, send_and_record_status)
        finally:
            path_label = scope["path"] if scope["path"] in route_paths else "other"  # bounds the label cardinality
            latency.labels(path_label, status).observe(time.perf_counter() - start_time)

    return handle_request
