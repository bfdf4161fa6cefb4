"""The proxy over HTTP, through the official SDK where it can say the thing."""

import asyncio
import json

import aiohttp
import numpy as np
import openai
import pytest

from proxy import server
from proxy.dialects import exchange
from proxy.engine import Sample
from tests.scripted import HANG, scripted_proxy
from trees.records import as_tokens

STRICT = {"max_retries": 0, "_strict_response_validation": True}  # every reply and event is held to the SDK's types
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("read", "now")]
BUSY = (
    '<think>\nLet me see.\n</think>\n\nOn it.\n<tool_call>\n{"name": "read", "arguments": {"path": "é.txt"}}\n</tool_call>'
    '\n<tool_call>\n{"name": "now"}\n</tool_call>'
)


def sdk(proxy):
    return openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=proxy.key, **STRICT)


async def ask(proxy, messages=HELLO, **options):
    async with sdk(proxy) as client:
        return await client.chat.completions.create(model="anything", messages=messages, **options)


async def post(proxy, body, headers=None):
    headers = {"Authorization": f"Bearer {proxy.key}"} if headers is None else headers
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{proxy.url}/v1/chat/completions", data=body, headers=headers) as r,
    ):
        return r.status, await r.json()


@pytest.mark.parametrize("family", ["qwen3", "known"])
@pytest.mark.parametrize("slow", [False, True])
async def test_the_sdk_builds_the_same_message_streamed_and_not(family, slow, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.02)
    async with scripted_proxy(BUSY, family=family, waited=0.1 * slow) as proxy, sdk(proxy) as client:
        whole = await ask(proxy, tools=TOOLS)
        options = {"model": "m", "messages": HELLO, "tools": TOOLS, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(**options) as stream:
            streamed = await stream.get_final_completion()
        call = (await proxy.close()).calls[0]
    for completion in (whole, streamed):
        message = completion.choices[0].message
        assert (message.role, message.reasoning_content, message.content) == ("assistant", "Let me see.", "On it.")
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("read", '{"path": "é.txt"}'),
            ("now", "{}"),
        ]
        assert len({c.id for c in message.tool_calls if c.id.isalnum()}) == 2
        assert completion.choices[0].finish_reason == "tool_calls"
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (
            call.prompt_length,
            len(call.output_ids),
        )


async def test_the_campaigns_sampling_applies_whatever_the_client_asks():
    async with scripted_proxy("hi", max_new_tokens=50) as proxy:
        for _ in range(2):
            await ask(proxy, temperature=0, seed=1, top_p=0.1, max_tokens=32000)
    first, second = proxy.engine.requests
    assert (first.temperature, first.max_tokens) == (0.7, 50)
    assert first.seed != second.seed


async def test_content_parts_and_cache_markers_do_not_fork_the_chain():
    async with scripted_proxy("hi") as proxy:
        await ask(proxy, [{"role": "user", "content": [{"type": "text", "text": "hello", "cache_control": {}}]}])
        await ask(
            proxy, [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "hi"}], "refusal": None}, *HELLO]
        )
        first, second = (await proxy.close()).calls
    assert (second.parent, second.shared_tokens) == (0, first.length)


async def test_a_long_prompt_overflows_and_a_greedy_limit_does_not():
    async with scripted_proxy("hi", max_new_tokens=32000) as proxy:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as raised:
            await ask(proxy, [{"role": "user", "content": "z" * 5000}])
        assert raised.value.code == "context_length_exceeded"
        usage = (await ask(proxy, max_tokens=32000)).usage
    assert proxy.engine.requests[0].max_tokens == 4096 - usage.prompt_tokens


@pytest.mark.parametrize(
    "option",
    [
        {"tool_choice": "sometimes"},
        {"tool_choice": {"type": "function", "function": {"name": "unknown"}}},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"logprobs": True},
        {"web_search_options": {"search_context_size": "low"}},
        {"stop": list("abcdefghijklmnopq")},
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(option):
    async with scripted_proxy("hi") as proxy:
        with pytest.raises(openai.BadRequestError, match=next(iter(option))):
            await ask(proxy, tools=TOOLS, **option)


async def test_stop_tool_choice_none_and_single_calls_are_honoured():
    async with scripted_proxy(BUSY, family="qwen3") as proxy:
        assert (await ask(proxy, stop=" it")).choices[0].message.content == "On"
        assert not (await ask(proxy, tools=TOOLS, tool_choice="none")).choices[0].message.tool_calls
        assert len((await ask(proxy, tools=TOOLS, parallel_tool_calls=False)).choices[0].message.tool_calls) == 1


async def test_allowed_tools_are_the_only_ones_offered():
    async with scripted_proxy('{"name": "now", "arguments": {}}') as proxy, sdk(proxy) as client:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
        assert (await ask(proxy, tools=TOOLS, tool_choice=choice)).choices[0].message.tool_calls[
            0
        ].function.name == "now"
        flat = [{"type": "function", "name": name} for name in ("read", "now")]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": flat[1:]}
        await client.responses.create(model="m", input="hello", tools=flat, tool_choice=choice)
    assert [bool(request.grammar) for request in proxy.engine.requests] == [True, False]
    assert all('"now"' in prompt and '"read"' not in prompt for prompt in proxy.engine.prompts())


async def test_too_many_values_are_refused_and_commas_in_a_text_are_not_values(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_VALUES", 50)
    async with scripted_proxy("hi") as proxy:
        await ask(proxy, [{"role": "user", "content": text} for text in ("\\", '",[{' * 99)])
        with pytest.raises(openai.BadRequestError, match="may hold 50 values"):
            await ask(proxy, HELLO * 20)


async def test_huge_tools_and_texts_overflow_without_being_rendered(monkeypatch):
    async with scripted_proxy("hi") as proxy:
        monkeypatch.setattr(proxy.renderer, "render", None)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await ask(proxy, tools=[{"type": "function", "function": {"name": "x", "description": "z" * 300_000}}])
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await ask(proxy, [{"role": "user", "content": "z" * 200_000}])


@pytest.mark.parametrize(
    "body",
    [
        "",
        "{oops",
        "[]",
        "[" * 5000,
        '{"messages": []}',
        '{"messages": [{"role": "wizard", "content": "x"}]}',
        '{"messages": [{"role": "user", "content": 3}]}',
        '{"messages": [{"role": "user", "content": "\\ud800"}]}',
        json.dumps({"messages": HELLO, "max_tokens": 0}),
        json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}),
        json.dumps({"messages": HELLO, "tools": [{"function": {"name": "x", "parameters": "P"}}]}).replace(
            '"P"', '{"a":' * 900 + "1" + "}" * 900
        ),
    ],
    ids=lambda body: body[:40],
)
async def test_a_bad_request_is_a_400_and_no_fault(body):
    async with scripted_proxy("hi") as proxy:
        status, answer = await post(proxy, body)
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
        assert not (await proxy.close()).fault


async def test_a_missing_wrong_or_finished_key_gets_a_401():
    body = json.dumps({"messages": HELLO})
    async with scripted_proxy("hi") as proxy:
        assert (await post(proxy, body, {}))[0] == 401
        assert (await post(proxy, body, {"Authorization": "Bearer sk-guess"}))[0] == 401
        assert (await post(proxy, body))[0] == 200
        await proxy.close()
        assert (await post(proxy, body))[0] == 401


@pytest.mark.parametrize(
    "broken",
    [
        RuntimeError("out of memory"),
        Sample(as_tokens([]), np.array([], np.float32), as_tokens([]), "end"),
        Sample(as_tokens([5]), np.array([None], np.float32), as_tokens([0]), "end"),
        Sample(as_tokens([5, 6]), np.array([-1], np.float32), as_tokens([0, 0]), "end"),
    ],
)
async def test_a_broken_engine_is_a_fault_and_nothing_is_made_up(broken):
    async with scripted_proxy(broken) as proxy:
        with pytest.raises(openai.InternalServerError):
            await ask(proxy)
        capture = await proxy.close()
    assert capture.fault and not capture.calls


@pytest.mark.parametrize("stream", [False, True])
async def test_a_dropped_connection_stops_the_sampling_and_the_reply_does_not_train(stream):
    async with scripted_proxy(HANG, "hi") as proxy:
        with pytest.raises(openai.APITimeoutError):
            await ask(proxy, stream=stream, timeout=0.5)
        await asyncio.wait_for(proxy.engine.cancelled[proxy.engine.requests[0].id].wait(), 10)
        await ask(proxy)
        calls = (await proxy.close()).calls
    assert [(len(call.output_ids), call.dropped) for call in calls] == [(2, "undelivered"), (3, None)]
