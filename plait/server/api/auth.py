"""The API key."""

import hashlib
import hmac

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from plait.errors import PlaitError
from plait.server.api.errors import ApiError


def is_health(scope: Scope) -> bool:
    return scope["path"] in ("/health", scope.get("root_path", "") + "/health")


class Key:
    def __init__(self, key: str) -> None:
        if not key.strip():
            raise PlaitError("--api-key is empty")
        self._digest = hashlib.sha256(key.strip().encode()).digest()  # comparing digests hides the length too

    def refusal(self, scope: Scope) -> Response | None:
        """The answer to a request that lacks it."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if is_health(scope) or any(hmac.compare_digest(hashlib.sha256(key).digest(), self._digest) for key in offered):
            return None
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        error = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return error.response(scope["path"])


class RequireKey:
    """Pure ASGI, so that it adds nothing to a stream and hides no disconnect."""

    def __init__(self, app: ASGIApp, key: Key) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._key.refusal(scope)
        await (refusal or self._app)(scope, receive, send)
