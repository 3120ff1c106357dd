"""The route /score, whose body is one request or a list. It bypasses FastAPI's slower decoding and encoding."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from graphsage_dist.errors import InputError
from graphsage_dist.serving.batching import RequestCoalescer, iter_isolated_results
from graphsage_dist.serving.request_models import MAX_LIST_LENGTH, ScoreRequest
from graphsage_dist.serving.service import ModelService

REQUEST_SCHEMA = {"$ref": "#/components/schemas/ScoreRequest"}  # FastAPI defines it for /explain
BODY_SCHEMA = {"anyOf": [REQUEST_SCHEMA, {"type": "array", "items": REQUEST_SCHEMA, "maxItems": MAX_LIST_LENGTH}]}
SCORE_OPENAPI_FIELDS = {"requestBody": {"required": True, "content": {"application/json": {"schema": BODY_SCHEMA}}}}
LIST_ADAPTER = TypeAdapter[list[ScoreRequest]](Annotated[list[ScoreRequest], Field(max_length=MAX_LIST_LENGTH)])

type Body = ScoreRequest | list[ScoreRequest]


class ScoreHandler:
    """Scores the bodies of concurrent requests together with `service`."""

    def __init__(self, service: ModelService) -> None:
        self._service = service
        # By whether a body needs Neo4j, so that the others are not delayed or failed with it.
        self._coalescers = {needs_neo4j: RequestCoalescer(self._score_bodies) for needs_neo4j in (False, True)}

    async def answer_request(self, content: bytes) -> bytes:
        """Return the JSON response to the JSON body `content`."""
        body = _decode_body(content)
        needs_neo4j = any(element.payments is None for element in _list_elements(body))
        return await self._coalescers[needs_neo4j].submit(body)

    def _score_bodies(self, bodies: Sequence[Body]) -> list[bytes]:
        elements = [element for body in bodies for element in _list_elements(body)]
        if len(bodies) == 1 and isinstance(bodies[0], list):
            return [to_json(self._score_list(elements))]
        responses = iter(self._score_elements(elements))
        return [
            to_json(list(islice(responses, len(body))) if isinstance(body, list) else next(responses))
            for body in bodies
        ]

    def _score_list(self, elements: list[ScoreRequest]) -> list[dict[str, Any]]:
        """Return the responses, or raise the error of the first invalid element, with its index."""
        responses = []
        for index, result in enumerate(iter_isolated_results(self._score_elements, elements)):
            if isinstance(result, InputError):
                raise type(result)(f"Element {index}: {result}")
            if isinstance(result, Exception):
                raise result
            responses.append(result)
        return responses

    def _score_elements(self, elements: Sequence[ScoreRequest]) -> list[dict[str, Any]]:
        return self._service.score_subjects([element.to_query() for element in elements])


def _decode_body(content: bytes) -> Body:
    is_list = content.lstrip().startswith(b"[")
    try:
        return LIST_ADAPTER.validate_json(content) if is_list else ScoreRequest.model_validate_json(content)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
    location = list(map(str, first_error["loc"]))
    if first_error["type"] == "too_long" and not location:
        raise InputError(f"The list has more than {MAX_LIST_LENGTH} elements. Send it in several requests.")
    prefix = f"Element {location.pop(0)}: " if is_list and location else ""
    raise InputError(f"{prefix}{'.'.join(location) or 'body'}: {first_error['msg']}")


def _list_elements(body: Body) -> list[ScoreRequest]:
    return body if isinstance(body, list) else [body]
