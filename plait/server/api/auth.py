"""The API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from plait.server.api.errors import ApiError


class RequireKey:
    """Pure ASGI, so that it adds nothing to a stream and hides no disconnect."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()  # digests are compared, which hides the length too

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        error = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await error.response(scope["path"])(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(hashlib.sha256(key).digest(), self._digest) for key in offered)
