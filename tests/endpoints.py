"""An OpenAI-compatible endpoint on loopback that says what a test has written."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web

from grading.models import HostedModel
from grading.settings import ModelSettings
from proxy.endpoint import Endpoint


@asynccontextmanager
async def fake_endpoint(answer):
    """`answer` gets a request's body, and returns a text, a whole message, or an HTTP status."""
    requests = []

    async def handle(request):
        requests.append(await request.json() | {"authorization": request.headers.get("Authorization")})
        if isinstance(said := answer(requests[-1]), int):
            return web.Response(status=said, text="no")
        message = {"role": "assistant"} | ({"content": said} if isinstance(said, str) else said)
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", requests=requests)
    finally:
        await runner.cleanup()


def model_at(server):
    return HostedModel(Endpoint(ModelSettings(url=server.url, model="j"), "j", "key"))
