"""A real LangGraph agent, with its requirements installed and a tool server granted."""

import json

from aiohttp import web

from campaign.file import read_campaign
from campaign.plan import read_plan
from sandboxes.sandbox import Sandbox
from tests.episodes import rolled_out
from tests.folders import write
from tests.harnesses.test_presets import assert_trains_exactly, call
from tests.scripted import scripted_proxy
from trees.records import messages_of
from trees.wire import pack

CAMPAIGN = """
model: some/model
tasks: tasks.jsonl
harnesses:
  - {name: team, command: python3 agent.py, requirements: requirements.txt, env: {SEARCH: "http://localhost:%d"}}
sandbox: {allow_hosts: "localhost:%d", env: SEARCH_KEY}
"""
AGENT = '''
import os, sys, urllib.request
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

@tool
def search(query: str) -> str:
    """Look something up."""
    return urllib.request.urlopen(f"{os.environ['SEARCH']}/?q={query}&key={os.environ['SEARCH_KEY']}").read().decode()

model = ChatOpenAI(model="gpt-4o")

def researcher(state):
    return {"messages": model.bind_tools([search]).invoke([("system", "You research."), *state["messages"]])}

def writer(state):
    open("answer", "w").write(model.invoke([("system", "You write."), ("user", state["messages"][-1].content)]).content)

graph = StateGraph(MessagesState).add_node(researcher).add_node(writer).add_node("tools", ToolNode([search]))
graph.add_edge(START, "researcher").add_edge("tools", "researcher")
graph.add_conditional_edges("researcher", tools_condition, {"tools": "tools", "__end__": "writer"})
graph.compile().invoke({"messages": [("user", sys.stdin.read())]})
'''


async def test_both_roles_train_and_the_granted_key_is_used_but_never_stored(tmp_path):
    async def search(request):
        return web.Response(text=f"Oslo, says {request.query['key']}" if request.query["key"] == key else "denied")

    key, runner = "key-0123456789", web.ServerRunner(web.Server(search))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    files = {
        "c.yaml": CAMPAIGN % ((runner.addresses[0][1],) * 2),
        "agent.py": AGENT,
        "requirements.txt": "# pinned\r\nlanggraph==1.3.6\r\nlangchain-openai==1.8.11  # the client\r\n",
        "tasks.jsonl": json.dumps({"prompt": "The capital of Norway?", "verify": "grep -q Oslo answer"}),
    }
    plan = read_plan(read_campaign(write(tmp_path, files) / "c.yaml"), "train")
    sandbox, replies = (
        Sandbox(plan.settings.sandbox, {"SEARCH_KEY": key}),
        [call("search", query="capital"), "Oslo", "It is Oslo."],
    )
    async with scripted_proxy(*replies, family="qwen2_5", secrets=sandbox.variables) as proxy:
        rollout = await rolled_out(proxy, plan.harnesses[0], plan.tasks[0], sandbox=sandbox)
    await runner.cleanup()
    assert_trains_exactly(rollout, proxy.engine)
    assert [messages_of(rollout.calls, i)[0].content for i in range(3)] == ["You research."] * 2 + ["You write."]
    assert messages_of(rollout.calls, 1)[-2].content == "Oslo, says $SEARCH_KEY" and key.encode() not in pack(rollout)
