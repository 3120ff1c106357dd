"""Access control for the HTTP API: the bearer token, the Host header and the size limit of a request."""

import os
import secrets
from http import HTTPStatus

from fastapi import Request
from fastapi.responses import JSONResponse, Response

from graphsage_dist.errors import InputError

TOKEN_VARIABLE = "GRAPHSAGE_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_REQUEST_BYTES = 1 << 20
PUBLIC_PATH_PREFIXES = ("/health", "/docs", "/openapi.json", "/static-offline-docs")
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]", "::1")


def read_token(host: str) -> str | None:
    """Return the bearer token from the environment. Only a server that listens on a loopback `host` may have none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and host in LOOPBACK_HOSTS:
        return None
    if len(token) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"serve.host={host} needs a token of {MIN_TOKEN_LENGTH} characters or more in ${TOKEN_VARIABLE}."
        )
    return token


def check_request(request: Request, token: str | None) -> Response | None:
    """Return the error response that rejects `request`, or None if it is allowed. This reads only the headers."""
    headers = request.headers
    if not token:
        # This prevents DNS rebinding, in which a web page points its own host name at this machine.
        if request.url.hostname not in LOOPBACK_HOSTS:
            message = "Without a token, only requests for localhost are answered."
            return build_error_response(HTTPStatus.FORBIDDEN, message)
    elif not request.scope["path"].startswith(PUBLIC_PATH_PREFIXES):
        authorization = headers.get("authorization", "")
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            return build_error_response(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Bearer TOKEN.")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        message = f"A request must have a Content-Length header of at most {MAX_REQUEST_BYTES >> 20} MiB."
        return build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return None


def build_error_response(status: HTTPStatus, message: str) -> Response:
    """Return a response with the JSON body {"error": message}."""
    return JSONResponse({"error": message}, status.value)
