"""Chat messages to a real OpenClaw gateway, which calls the real `arborl assistant`. Only the two models are scripted."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from pathlib import Path

import aiohttp
from PIL import Image, ImageOps

from assistant.serve import SKILL
from sandboxes.installs import ensure
from sandboxes.presets.openclaw import INSTALL
from tests.assistants import KEYS, latest_question, write_assistant
from tests.endpoints import fake_endpoint
from tests.jobs import ARBORL, exported, isolated
from tests.screens import write_screenspot

PORT, TOKEN = 18700, "the-gateways-own-token"
WORLD = "worlds: {web: {devices: {urls: 'browser://', copies: 1}, options: {task: focus-text}}}"
INTENTS = {
    r"Please (.*)": ("do_task", "request"),
    r"Run the (\w+) benchmark": ("run_benchmark", "name"),
    r"Code (\w+)": ("reply", "code"),
}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def gateway_model(request):
    """It does as the skill says, and repeats what the tool said."""

    def call(tool, **arguments):
        function = {"name": f"anna__{tool}", "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": f"call{len(request['messages'])}", "type": "function", "function": function}]}

    for message in reversed(request["messages"]):
        if message["role"] == "tool":
            running = re.search(r"The (\w+) is still running", text_of(message))
            return call("progress", of=running[1]) if running else text_of(message)
        for pattern, (tool, argument) in INTENTS.items() if message["role"] == "user" else ():
            if found := re.search(f"<<{pattern}>>", text_of(message)):
                return call(tool, **{argument: found[1]})
    return "I did not understand."


def agent_model(request):
    everything, last = json.dumps(request["messages"]), text_of(request["messages"][-1])
    if button := re.search(r"button (\d+)", last):
        return f"[{15 + 20 * int(button[1])}, {15 if button[1] != '0' else 99}]"
    if image := re.search(r"base64,([^\"]+)", everything):  # it clicks what is not white, below the page's heading
        screen = Image.open(BytesIO(b64decode(image[1]))).convert("L").crop((0, 52, 158, 208))
        left, top, right, bottom = ImageOps.invert(screen).getbbox()
        return f"click {(left + right) // 2} {52 + (top + bottom) // 2}"
    if "textbox" in last:
        return "SCREEN"
    return "Done." if last.startswith("Output:") else "```bash\ntr a-z A-Z <a.txt | tee b.txt\n```"


def configure_gateway(home, model_url, assistant_url):
    (skills := home / "workspace/skills/arborl").mkdir(parents=True)
    shutil.copy(SKILL, skills)
    model = {"id": "policy", "name": "policy", "input": ["text"], "contextWindow": 200_000, "maxTokens": 4096}
    provider = {"baseUrl": model_url, "apiKey": "none", "api": "openai-completions", "models": [model]}
    agent = {"model": {"primary": "scripted/policy"}, "workspace": str(home / "workspace"), "skipBootstrap": True}
    server = {"url": assistant_url, "transport": "streamable-http", "headers": {"Authorization": "Bearer ${ANNA_KEY}"}}
    config = {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": PORT,
            "auth": {"mode": "token", "token": TOKEN},
            "http": {"endpoints": {"chatCompletions": {"enabled": True}}},
        },
        "update": {"checkOnStart": False, "auto": {"enabled": False}},
        "telemetry": {"enabled": False},
        "models": {"mode": "replace", "catalogRefresh": {"enabled": False}, "providers": {"scripted": provider}},
        "agents": {"defaults": agent | {"skills": ["arborl"], "heartbeat": {"every": "0m"}}},
        "plugins": {"enabled": False},
        "mcp": {"servers": {"anna": server}},
        "tools": {"allow": ["read", "anna__*"], "fs": {"workspaceOnly": True}, "toolSearch": False},
    }
    (home / ".openclaw").mkdir()
    (home / ".openclaw/openclaw.json").write_text(json.dumps(config))
    switches = ["NO_AUTO_UPDATE", "DISABLE_BONJOUR", "NO_RESPAWN", "SKIP_CHANNELS", "SKIP_CRON"]
    env = {"HOME": str(home), "PATH": f"{INSTALL.folder}/bin:/usr/bin:/bin", "ANNA_KEY": KEYS["ANNA_KEY"]}
    return env | {"DO_NOT_TRACK": "1"} | {f"OPENCLAW_{switch}": "1" for switch in switches}


@asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await asyncio.wait_for(process.wait(), 60)


async def converse(url, model):
    env = configure_gateway(Path("home").resolve(), model.url, url)
    openclaw = INSTALL.folder / "bin/node", INSTALL.folder / "lib/node_modules/openclaw/openclaw.mjs"
    async with (
        running(*openclaw, "gateway", "run", env=env, cwd="home") as gateway,
        aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", headers={"Authorization": f"Bearer {TOKEN}"}) as http,
    ):

        async def is_ready():
            with suppress(aiohttp.ClientError):
                async with http.get("/readyz") as response:
                    return response.ok

        async def send(text):
            body = {"model": "openclaw", "user": "anna", "messages": [{"role": "user", "content": f"<<{text}>>"}]}
            async with http.post("/v1/chat/completions", json=body, timeout=aiohttp.ClientTimeout(900)) as response:
                assert response.ok, await response.text()
                said = (await response.json())["choices"][0]["message"]["content"]
            print(f"> {text}\n{said}\n", flush=True)
            return said

        async with asyncio.timeout(900):
            while not await is_ready():
                assert gateway.returncode is None
                await asyncio.sleep(1)

        said = await send("Please put a.txt into b.txt, in capitals")
        assert "by command line: completed" in said and "APPLES" in said
        assert "Recorded" in await send(f"Code {latest_question(Path())[1]}")

        assert "Waiting" in await send("Please focus the textbox")
        question, yes, _ = latest_question(Path())
        print(question.strip(), flush=True)
        assert yes not in json.dumps(model.requests)
        said = await send(f"Code {yes}")
        assert "by command line, then screen: completed" in said and "on input" in question
        assert "Recorded" in await send(f"Code {latest_question(Path())[1]}")

        assert re.search(r"overall +3 +4 +75.00", await send("Run the web benchmark"))
    assert "Hand a task to the user" in text_of(model.requests[0]["messages"][0])  # the skill was loaded


async def main():
    """Runs in a network of its own."""
    async with fake_endpoint(agent_model) as engine, fake_endpoint(gateway_model) as model:
        benchmark = f"{{benchmark: screenspot-v2, annotations: {write_screenspot(Path(), 4)}, coordinates: pixels}}"
        file = write_assistant(Path(), engine.url, WORLD, "screen: web", f"benchmarks: {{web: {benchmark}}}")
        async with running(*ARBORL, "assistant", file, env=os.environ | KEYS, stdout=subprocess.PIPE) as assistant:
            await converse((await asyncio.wait_for(assistant.stdout.readline(), 120)).split()[-1].decode(), model)


def test_messages_get_a_task_done_by_the_command_line_another_on_the_screen_and_a_benchmark_run(tmp_path):
    ensure(INSTALL)
    script = f"import asyncio, sys; sys.path.insert(0, {str(Path(ARBORL[1]).parent)!r}); import tests.long.test_gateway as t; asyncio.run(t.main())"
    subprocess.run(isolated(sys.executable, "-c", script), cwd=tmp_path, timeout=3000, check=True)
    assert [(one["task"], one["kind"], one["reward"], one["completion"]) for one in exported(tmp_path)] == [
        ("anna-1", "command line", 1, None),
        ("anna-2", "command line", 1, None),
        ("anna-2", "screen", 1, 1),  # the page's own check passed too
    ]
    files = subprocess.check_output(["tar", "-xOf", max((tmp_path / "run/workspaces/anna").iterdir()), "./b.txt"])
    assert files == b"APPLES\n"
