import pytest

from campaign import check
from tests.campaigns import plan_of
from trees.errors import BadInput


async def test_check_greets_the_mcp_servers_of_every_task(tmp_path, monkeypatch):
    def no_model(_):
        raise BadInput("no model")

    monkeypatch.setattr(check, "model_of", no_model)
    commands, said = {"sound": "read; echo serverInfo; sleep 1", "broken": "python3 nope.py"}, []
    tasks = [{"id": k, "prompt": "Go.", "verify": "false", "mcp_servers": {"s": v}} for k, v in commands.items()]
    plan = plan_of(tmp_path, tasks, purpose="check")
    plan.eval_tasks = []
    with pytest.raises(BadInput, match="no model"):
        await check.check(plan, None, said.append)
    (problem,) = (line for line in said if line.startswith("problem"))
    assert "task broken: the MCP server s does not start" in problem and "nope.py" in problem
