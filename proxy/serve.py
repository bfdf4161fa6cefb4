"""The proxy alone, with an engine in the same process and nothing recorded."""

import asyncio
import hmac
from collections.abc import Callable

from proxy.embedded.engine import EmbeddedEngine
from proxy.rendering.load import load_renderer
from proxy.responder import Sampling
from proxy.server import start_server
from proxy.session import Session
from proxy.tokens import TokenResponder
from trees.errors import BadInput
from trees.model_folder import ModelFolder


async def serve(model: ModelFolder, port: int, api_key: str | None, announce: Callable[[int], None]) -> None:
    renderer, engine = load_renderer(model), EmbeddedEngine.load(model)
    responder = TokenResponder(renderer, engine, Sampling(None, model.context_length, model.context_length))

    def session(key: str) -> Session | None:
        allowed = api_key is None or hmac.compare_digest(ascii(key), ascii(api_key))
        return Session(responder) if allowed else None

    try:
        runner, port = await start_server(session, port)
    except OSError as error:
        raise BadInput(f"--port {port}: {error.strerror}") from error
    announce(port)
    try:
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
