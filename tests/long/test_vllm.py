"""Against a real vLLM: the installed one, or the program that SERVE_VLLM names in place of `vllm serve`."""

import asyncio
import json
import os
import shlex
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from campaign.ledger import Ledger
from learner.building import load_trainer
from learner.settings import LearnerSettings
from learner.state import engine_weights_of
from proxy.chat import Chat
from proxy.engine import SampleRequest
from proxy.grammar import grammar_of
from proxy.settings import EngineSettings
from proxy.vllm.client import Vllm
from proxy.vllm.server import Server, flags_for
from tests.actors.test_job import write_campaign
from tests.jobs import ARBORL, arborl, exported
from tests.learner.plain import batch_for
from tests.models import save_tiny_model
from tests.proxy.test_embedded import assert_exact
from tests.records import add_call, only_pack, random_rollouts, rollout
from trees.errors import Failure
from trees.model_folder import ModelFolder
from trees.records import as_tokens

COMMAND = os.environ.get("SERVE_VLLM", "")
ASKED = SampleRequest("a", as_tokens(range(5, 300)), 12, 0.7, 1)


@asynccontextmanager
async def serving(folder, kind, lora_rank=None):
    model = ModelFolder(save_tiny_model(folder / "model", kind, head_dim=64), 2048, "float32")
    server = Server(folder / "vllm.log")
    client = Vllm(server.url, AutoTokenizer.from_pretrained(model.path))
    try:
        await server.start(
            EngineSettings(command=COMMAND), model, flags_for(model, 1, lora_rank, "moe" in kind, False), client
        )
        await client.label(0)
        yield client, model, load_trainer(model, None, LearnerSettings(lora_rank=lora_rank), 0.7)
    finally:
        await client.close()
        server.process.stdin.close()
        await server.process.wait()


def gap(trainer, asked, sample):
    (call,) = add_call([], asked.prompt, sample.ids)
    pack = only_pack([rollout(1, [replace(call, allowed=sample.allowed, routes=sample.routes)])], keep_flat=True)
    return np.abs(trainer.policy.run(pack).cpu().numpy() - sample.logprobs)


@pytest.mark.parametrize(
    ("kind", "lora_rank"), [("llama", None), ("llama", 4), pytest.param("qwen3_moe", None, marks=pytest.mark.gpu)]
)
async def test_weights_change_in_mid_reply_and_each_token_is_exact_under_its_version(tmp_path, kind, lora_rank):
    async with serving(tmp_path, kind, lora_rank) as (client, model, trainer):
        engine_weights_of(trainer, model).write(tmp_path / "0")
        await client.load(0, tmp_path / "0")
        first = await client.sample(ASKED)
        assert gap(trainer, ASKED, first).max() < 1e-3 and (first.routes is not None) == ("moe" in kind)
        trainer.update(batch_for(trainer, random_rollouts(np.random.default_rng(0))), 1e-2)
        engine_weights_of(trainer, model).write(tmp_path / "1")
        long = replace(ASKED, max_tokens=1500)
        sampling = asyncio.create_task(client.sample(long))
        await asyncio.sleep(0.3)
        await client.load(1, tmp_path / "1")
        sample, later = await sampling, await client.sample(ASKED)
    old = sample.versions == 0
    assert old.any() and not old.all() and sorted(sample.versions) == list(sample.versions) and len(old) == 1500
    assert_exact(AutoModelForCausalLM.from_pretrained(model.path), long, sample, old, 1e-3)
    assert gap(trainer, long, sample)[~old].max() < 1e-3 and gap(trainer, ASKED, later).max() < 1e-3


async def test_endings_grammars_cancelling_and_a_bad_update(tmp_path):
    async with serving(tmp_path, "llama") as (client, model, trainer):
        assert await client.cache_tokens(2048) >= 2048
        ids = (await client.sample(replace(ASKED, temperature=0))).ids.tolist()
        ended = await client.sample(replace(ASKED, temperature=0, end_ids=(ids[3],)))
        assert (ended.finish, ended.ids.tolist()) == ("end", ids[: ids.index(ids[3]) + 1])
        stopped = await client.sample(replace(ASKED, max_tokens=1500, stop=("e",)))
        assert stopped.finish == "stop" and gap(trainer, ASKED, stopped).max() < 1e-3

        schema = {
            "type": "object",
            "properties": {"a": {"type": "boolean"}},
            "required": ["a"],
            "additionalProperties": False,
        }
        shaped = await client.sample(
            replace(ASKED, max_tokens=300, end_ids=(3,), grammar=grammar_of(Chat([], [], schema=schema)))
        )
        assert set(json.loads(AutoTokenizer.from_pretrained(model.path).decode(shaped.ids[:-1]))) == {"a"}
        assert shaped.finish == "end" and gap(trainer, ASKED, shaped).max() < 1e-3

        sampling = asyncio.create_task(client.sample(replace(ASKED, max_tokens=1500)))
        await asyncio.sleep(0.3)
        await client.cancel(ASKED.id)
        assert (await sampling).finish == "cancelled"

        snapshot = engine_weights_of(trainer, model)
        weights = snapshot.tensors["model.safetensors"]
        weights["model.norm.scale"] = weights.pop("model.norm.weight")
        snapshot.write(tmp_path / "renamed")
        with pytest.raises(Failure):
            await client.load(1, tmp_path / "renamed")
        assert client.version == 0


def test_the_demo_trains_on_it(tmp_path):
    engine = json.dumps({"kind": "vllm"} | ({"command": COMMAND} if COMMAND else {}))
    small = "steps=5", "eval_tasks=", "tasks_per_step=2", "context_length=2048", "dtype=float32", "max_staleness=2"
    busy = "sandbox.slots=2"  # so that rollouts are still running when new weights come
    print(arborl(tmp_path, "train", "run_dir=run", f"engine={engine}", *small, busy, seconds=1500))
    calls = [call for one in exported(tmp_path) for call in one["calls"]]
    print(sum(len(set(call["versions"])) > 1 for call in calls), "of", len(calls), "replies span two versions")
    assert any(len(set(call["versions"])) > 1 for call in calls)
    assert json.loads((tmp_path / "run/updates/000001.json").read_text())["learner"]["sampler_gap"] < 1e-3


def test_campaigns_start_and_resume_on_a_server_that_is_running_already(tmp_path):
    """The last one finds the server holding the weights of another run."""
    save_tiny_model(write_campaign(tmp_path) / "model", head_dim=64)
    flags = shlex.join(flags_for(ModelFolder(tmp_path, 2048, "float32"), 1, None, False, False))
    train = shlex.join(
        [*ARBORL, "train", "c.yaml", "eval_tasks=", "context_length=2048", "engine.servers=http://127.0.0.1:8000"]
    )
    script = f"""
        VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 {COMMAND or "vllm serve"} model --host 127.0.0.1 {flags} >vllm.log 2>&1 &
        trap "kill $!" EXIT
        until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null && grep -q "startup complete" vllm.log; do kill -0 $! || exit; sleep 1; done
        {train} steps=2 && {train} steps=4 && {train} steps=1 run_dir=other"""
    assert "resuming after update 2" in arborl(tmp_path, script, program=["bash", "-c"], seconds=900)
    assert Ledger(tmp_path / "other").update(1).learner.sampler_gap < 1e-3
