"""An engine that gives the replies that a test has written, and a proxy in front of it."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

from grading.checklist import Examiner
from proxy.engine import Sample
from proxy.recorder import Recorder
from proxy.rendering.known import KnownRenderer
from proxy.rendering.template import TemplateRenderer
from proxy.rendering.vocabulary import Vocabulary
from proxy.responder import Sampling
from proxy.tokens import TokenResponder
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from tests.models import CHATML, real_template, tiny_tokenizer
from trees.records import as_tokens
from worlds.steering import Steering

HANG = object()


def renderer_for(family):
    """`known` is Qwen3 through `renderers`, `plain` a template with no tools, and the rest are real templates."""
    if family == "known":
        return KnownRenderer(Vocabulary(tiny_tokenizer(real_template("qwen3"))), "Qwen/Qwen3-8B")
    tokenizer = tiny_tokenizer(CHATML, markup=()) if family == "plain" else tiny_tokenizer(real_template(family))
    return TemplateRenderer(Vocabulary(tokenizer), [tokenizer.eos_token_id])


class ScriptedEngine:
    """A reply is a text, a list of ids, a whole `Sample`, an exception, HANG, or a function that returns one."""

    def __init__(self, renderer, replies, waited=0.0):
        self.vocabulary, self.replies, self.waited = renderer.vocabulary, list(replies), waited
        self.end = self.vocabulary.tokenizer.eos_token_id
        self.requests, self.cancelled = [], {}

    def prompts(self):
        return [self.vocabulary.decode(request.prompt) for request in self.requests]

    async def sample(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if callable(reply):
            reply = reply(self.vocabulary.decode(request.prompt))
            reply = await reply if inspect.isawaitable(reply) else reply
        await asyncio.sleep(self.waited)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Sample):
            return reply
        if reply is HANG:
            await self.cancelled.setdefault(request.id, asyncio.Event()).wait()
            return self._sample([7, 8], "cancelled")
        ids = [*(self.vocabulary.encode(reply) if isinstance(reply, str) else reply), self.end]
        for length in range(1, len(ids)) if request.stop else ():
            if any(stop in self.vocabulary.decode(as_tokens(ids[:length])) for stop in request.stop):
                return self._sample(ids[:length], "stop")
        return self._sample(ids[: request.max_tokens], "length" if len(ids) > request.max_tokens else "end")

    async def cancel(self, request_id):
        self.cancelled.setdefault(request_id, asyncio.Event()).set()

    def _sample(self, ids, finish):
        return Sample(
            as_tokens(ids), np.full(len(ids), -0.5, np.float32), as_tokens([0] * len(ids)), finish, self.waited
        )


@asynccontextmanager
async def scripted_proxy(
    *replies, family="plain", context=4096, max_new_tokens=1000, waited=0.0, secrets=None, judge=None, folder=None
):
    """A real proxy on loopback, with one rollout open."""
    renderer = renderer_for(family) if isinstance(family, str) else family
    engine = ScriptedEngine(renderer, replies, waited)
    sampling = Sampling(0.7, max_new_tokens, context)
    sandbox = Sandbox(SandboxSettings())
    hooks = partial(Steering, sandbox=sandbox, referee=Examiner(judge, sandbox).may_go_on)
    async with Recorder(TokenResponder(renderer, engine, sampling), secrets, folder, hooks) as recorder:
        access = await recorder.open("seed")
        yield SimpleNamespace(
            recorder=recorder,
            sampling=sampling,
            engine=engine,
            renderer=renderer,
            key=access.key,
            url=f"http://127.0.0.1:{access.port}",
            close=lambda: recorder.close(access.key),
        )
