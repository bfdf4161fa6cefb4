"""The proxy against OpenEnv's capture proxy: calls a second, over HTTP, with a model that answers at once.

Each conversation has a system prompt, a tool, and turns with 2,000-token results, up to the stated length.
The timed calls then add a 200-token result each. OpenEnv leaves templating and tokenising to its engine,
so a stand-in engine does only that, with the same template and the tokenizer's fastest call. Our side
has seen every earlier turn, and OpenEnv only the last, which leaves it less to search.
"""

import asyncio
import json
import multiprocessing
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
from aiohttp import web

from benchmarks.report import MODEL, options, report
from campaign.models import fetch_model
from proxy.engine import Sample, SampleRequest
from proxy.rendering.load import load_renderer
from proxy.responder import Sampling
from proxy.server import start_server
from proxy.session import Session
from proxy.tokens import TokenResponder
from trees.model_folder import ModelFolder
from trees.records import as_tokens

WORDS = "the file line error test value return import class self name path data list true none open read".split()  # noqa: SIM905
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run", "parameters": {"type": "object"}}}]
ARGUMENTS = json.dumps({"command": "python -m pytest -q tests/test_parser.py"})
REPLY = f'<tool_call>\n{{"name": "bash", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>'
OPENENV = Path(sys.prefix, "openenv")  # apart, since it needs an older MCP library than ours
TURN, TIMED_TURN = 2000, 200


def model() -> ModelFolder:
    return fetch_model(MODEL)


def serve_ours(port: int) -> None:
    renderer = load_renderer(model())
    ids = renderer.vocabulary.encode(REPLY)

    class Instant:
        async def sample(self, request: SampleRequest) -> Sample:
            return Sample(ids, np.full(len(ids), -0.5, np.float32), as_tokens([0] * len(ids)), "end")

        async def cancel(self, request_id: str) -> None:
            pass

    responder, sessions = TokenResponder(renderer, Instant(), Sampling(1.0, 1000, 1 << 20)), dict[str, Session]()

    async def serve() -> None:
        await start_server(lambda key: sessions.get(key) or sessions.setdefault(key, Session(responder)), port)
        await asyncio.Event().wait()

    asyncio.run(serve())


def serve_engine(port: int) -> None:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model().path)
    ids = tokenizer.encode(REPLY)
    call = {"id": "call1", "type": "function", "function": {"name": "bash", "arguments": ARGUMENTS}}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    logprobs = {"content": [{"token": f"token_id:{token}", "logprob": -0.5} for token in ids]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls", "token_ids": ids, "logprobs": logprobs}

    async def complete(request: web.Request) -> web.Response:
        text = tokenizer.apply_chat_template(orjson.loads(await request.read())["messages"], tokenize=False)
        (encoded,) = await asyncio.to_thread(tokenizer.backend_tokenizer.encode_batch_fast, [text])
        body = {"id": "1", "object": "chat.completion", "choices": [choice], "prompt_token_ids": encoded.ids}
        return web.Response(body=orjson.dumps(body), content_type="application/json")

    app = web.Application(client_max_size=1 << 28)
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=1024, keepalive_timeout=3600)


def serve_openenv(port: int, engine: int) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    sys.path.insert(0, str(OPENENV))
    import uvicorn
    from openenv.core.harness.capture.server import create_app

    app = create_app(llm_url=f"http://127.0.0.1:{engine}/v1", model="policy")
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", access_log=False, timeout_keep_alive=3600)


@contextmanager
def serving(target: Callable[..., None], *arguments: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = multiprocessing.get_context("fork").Process(target=target, args=(port, *arguments))
    process.start()
    try:
        while process.is_alive():
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.join()


class Conversation:
    """Its messages are kept as JSON, so that the client costs next to nothing."""

    def __init__(self, http: aiohttp.ClientSession, key: str, seed: int) -> None:
        self._http, self._key, self._draws = http, key, np.random.default_rng(seed)
        system = " ".join(random.Random(0).choices(WORDS, k=TURN))
        self._messages = [orjson.dumps({"role": "system", "content": system})]
        self._messages.append(orjson.dumps({"role": "user", "content": f"Fix bug {seed}."}))

    async def turn(self, words: int, ask: bool = True) -> None:
        call = {"id": "call1", "type": "function", "function": {"name": "bash", "arguments": ARGUMENTS}}
        reply: Any = {"role": "assistant", "content": "", "tool_calls": [call]}
        if ask:
            body = b'{"model":"policy","tools":%s,"messages":[%s]}' % (orjson.dumps(TOOLS), b",".join(self._messages))
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            async with self._http.post("/v1/chat/completions", data=body, headers=headers) as response:
                assert response.status == 200, await response.text()
                reply = orjson.loads(await response.read())["choices"][0]["message"]
        text = " ".join([WORDS[i] for i in self._draws.integers(len(WORDS), size=words).tolist()])
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}
        self._messages += [orjson.dumps(reply), orjson.dumps(result)]


async def seconds(port: int, is_ours: bool, count: int, tokens: int, turns: int) -> float:
    limits: Any = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(3600)}
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **limits) as http:

        async def grown(seed: int) -> Conversation:
            key = f"{count}-{tokens}-{seed}"
            if not is_ours:
                async with http.post("/sessions", json={}) as response:
                    key = (await response.json())["session_id"]
            conversation = Conversation(http, key, seed)
            for _ in range(tokens // TURN - 1):
                await conversation.turn(TURN - 50, ask=is_ours)
            await conversation.turn(TIMED_TURN)
            return conversation

        async def go_on(conversation: Conversation) -> None:
            for _ in range(turns):
                await conversation.turn(TIMED_TURN)

        conversations = await asyncio.gather(*map(grown, range(count)))
        started = time.perf_counter()
        await asyncio.gather(*map(go_on, conversations))
        return time.perf_counter() - started


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--conversations", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--tokens", type=int, nargs="+", default=[4000, 32000, 128000])
    arguments = parser.parse_args()
    if not OPENENV.is_dir():
        parser.error("OpenEnv is not installed: run `make .venv/openenv`")
    model()
    for count in arguments.conversations:
        with ExitStack() as stack:
            engine, our_port = stack.enter_context(serving(serve_engine)), stack.enter_context(serving(serve_ours))
            their_port = stack.enter_context(serving(serve_openenv, engine))
            for tokens in arguments.tokens:
                turns = max(1, min(8, 128 // count))
                ours = asyncio.run(seconds(our_port, True, count, tokens, turns))
                theirs = asyncio.run(seconds(their_port, False, count, tokens, turns))
                rates = {"calls_a_second": count * turns / ours, "baseline_calls_a_second": count * turns / theirs}
                case, rates = f"{count} x {tokens // 1000}K tokens", {name: round(r, 1) for name, r in rates.items()}
                report(arguments.json, case, "OpenEnv capture proxy", theirs, ours, **rates)


if __name__ == "__main__":
    main()
