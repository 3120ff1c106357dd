"""Run the HTTP server, and load newly published models in the background."""

import socket
import threading

import torch
import uvicorn

from graphsage_dist.config import GraphConfig, ServeConfig
from graphsage_dist.errors import InputError
from graphsage_dist.serving.api import build_application
from graphsage_dist.serving.service import ModelService
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace

MAX_CONNECTIONS = 256


def load_service(workspace: Workspace, graph_config: GraphConfig) -> ModelService:
    """Return a service for the published run and the latest fraud study. Raise InputError if neither exists."""
    torch.set_num_threads(1)  # a request is too small to gain from more threads
    service = ModelService(workspace, graph_config)
    service.refresh_embedding_service()
    service.refresh_scoring_service()
    if service.embedding_service is None and service.scoring_service is None:
        raise InputError(f"{workspace} has nothing to serve. Run `publish` or `fraud` first.")
    return service


def run_server(service: ModelService, config: ServeConfig, token: str | None) -> None:
    """Answer HTTP requests until the process receives a signal. With a `token`, requests must send it."""
    with _open_listener(config) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stop_event = threading.Event()
        threading.Thread(target=_poll_for_models, args=(service, config.check_seconds, stop_event), daemon=True).start()
        try:
            port = listener.getsockname()[1]
            log.info("listening on http://%s:%d, with its page at /docs", config.host, port)
            uvicorn_config = uvicorn.Config(
                build_application(service, token),
                lifespan="off",
                ws="none",
                log_level="warning",
                limit_concurrency=MAX_CONNECTIONS,
            )
            uvicorn.Server(uvicorn_config).run([listener])
        finally:
            stop_event.set()


def _open_listener(config: ServeConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on serve.host={config.host} and serve.port={config.port}: {error.strerror}. "
            "Choose another address or port."
        ) from None


def _poll_for_models(service: ModelService, interval_seconds: float, stop_event: threading.Event) -> None:
    while not stop_event.wait(interval_seconds):
        for refresh_model in (service.refresh_embedding_service, service.refresh_scoring_service):
            try:
                refresh_model()
            except Exception as error:  # whatever is wrong with a new model, the current one stays in service
                log.warning("A new model could not be loaded: %r", error)
