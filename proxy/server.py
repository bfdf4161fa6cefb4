"""The HTTP side of the proxy. It has no routes but the model APIs, since agents reach it."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from proxy.chat import Refusal
from proxy.dialects import Exchange, Json, dumps
from proxy.dialects.chat_completions import ChatCompletions
from proxy.dialects.messages import Messages
from proxy.dialects.responses import Responses
from proxy.session import Pending, Session
from trees.redaction import redact

DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
MAX_BODY_MB = 64
KEEP_ALIVE_SECONDS = 10.0

Sessions = Callable[[str], Session | None]  # by API key


async def start_server(sessions: Sessions, port: int = 0) -> tuple[web.AppRunner, int]:
    """Listen on loopback. Returns the runner, whose `cleanup` stops it, and the port."""
    app = web.Application(client_max_size=MAX_BODY_MB << 20)
    for path, dialect in DIALECTS.items():
        app.router.add_post(path, partial(_handle, sessions, dialect))
    app.router.add_post("/v1/messages/count_tokens", partial(_handle, sessions, Messages, counting=True))
    app.router.add_get("/v1/models", partial(_models, sessions))
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    return runner, runner.addresses[0][1]


async def _handle(
    sessions: Sessions, dialect: type[Exchange], request: web.Request, counting: bool = False
) -> web.StreamResponse:
    try:
        session = _authorise(sessions, request)
        read = partial(dialect, body := redact(await request.read(), session.secrets), session.sees)
        # Decoding images here would hold up every other rollout.
        exchange = await asyncio.to_thread(read) if session.sees and b"base64" in body else read()
        if counting:
            return _json({"input_tokens": session.count_tokens(exchange.chat)})
        pending = session.start(exchange.chat, request.headers)
    except Refusal as refusal:
        return _error(dialect, refusal)
    except web.HTTPRequestEntityTooLarge:
        return _error(dialect, Refusal(f"a request may be {MAX_BODY_MB} MB", 413))
    except RecursionError:
        return _error(dialect, Refusal("the request is nested too deeply"))
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        return await _respond(request, exchange, session, pending, stream)
    except ConnectionError:
        return stream
    finally:
        await asyncio.shield(session.abandon(pending))


async def _respond(
    request: web.Request, exchange: Exchange, session: Session, pending: Pending, stream: web.StreamResponse
) -> web.StreamResponse:
    """Content is sent only once it is whole: harnesses run tool calls from streams that then break."""
    while not (await asyncio.wait([pending.task], timeout=KEEP_ALIVE_SECONDS if exchange.stream else None))[0]:
        if not stream.prepared:
            await stream.prepare(request)
            await stream.write(exchange.opening(None))
        await stream.write(exchange.keep_alive())
    reply = pending.task.result()
    if isinstance(reply, Refusal):
        if not stream.prepared:
            return _error(type(exchange), reply)
        await stream.write_eof(exchange.error_event(reply))
        return stream
    if request.transport is None or request.transport.is_closing():
        raise ConnectionResetError
    session.deliver(pending)  # before the write, since the next request may follow it at once
    if not exchange.stream:
        return _json(exchange.response(reply))
    opening = b"" if stream.prepared else exchange.opening(reply)
    await stream.prepare(request)
    await stream.write_eof(opening + b"".join(exchange.events(reply)))
    return stream


async def _models(sessions: Sessions, request: web.Request) -> web.Response:
    try:
        _authorise(sessions, request)
    except Refusal as refusal:
        return _error(ChatCompletions, refusal)
    return _json({"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "arborl"}]})


def _authorise(sessions: Sessions, request: web.Request) -> Session:
    bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
    if session := sessions(request.headers.get("x-api-key") or bearer):
        return session
    raise Refusal("the API key is missing, wrong, or belongs to a rollout that has finished", 401)


def _error(dialect: type[Exchange], refusal: Refusal) -> web.Response:
    return _json(dialect.error(refusal), refusal.status)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=dumps(body), status=status, content_type="application/json")
