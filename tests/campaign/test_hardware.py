import json
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import yaml

from campaign import hardware
from campaign.file import read_campaign
from campaign.hardware import Hardware, Layout, cache_slots, lay_out, node_slots
from campaign.plan import read_plan
from tests.episodes import preset
from tests.models import FAMILIES, tiny_model
from trees.errors import BadInput
from trees.shape import Shape

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = {
    "one-gpu": Shape(36, 2560, 9728, 9728, 4096, 1024, 151936, True),
    "qwen3-8b": Shape(36, 4096, 12288, 12288, 4096, 1024, 151936, False),
    "qwen3-30b-a3b": Shape(48, 2048, 8 * 768, 128 * 768, 4096, 512, 151936, False),
}


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    monkeypatch.setattr(hardware, "find_spec", lambda _: True)


def layout(example, gpus, gigabytes, *overrides, training=True):
    settings = read_campaign(EXAMPLES / f"{example}.yaml", overrides).settings
    return lay_out(settings, MODELS[example], Hardware(gpus, gigabytes * 1e9), training)


@pytest.mark.parametrize(
    "path", sorted(set(EXAMPLES.glob("*.yaml")) - {EXAMPLES / "aws-cluster.yaml"}), ids=lambda path: path.name
)
def test_every_example_reads(path):
    assert read_plan(read_campaign(path), "train").training(1)


@pytest.mark.parametrize("kind", list(FAMILIES)[:4])
def test_the_count_of_parameters_is_near_the_true_one(kind):
    model = tiny_model(kind)
    assert Shape.of(model.config.to_dict()).parameters == pytest.approx(model.num_parameters(), rel=0.01)


@pytest.mark.parametrize("path", [EXAMPLES / "aws-cluster.yaml", EXAMPLES.parent / "cluster.yaml"])
def test_the_cluster_files_fit_rays_schema(path):
    schema = json.loads((Path(find_spec("ray").origin).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load(path.read_text()), schema)


def test_gpus_are_shared_out_by_what_the_model_needs():
    assert layout("one-gpu", 1, 24) == Layout("embedded", 1, 0.5, 1, 0.5, shares_base=True)
    assert layout("one-gpu", 2, 24) == Layout("vllm", 1, 1, 1, 1, "disk")
    assert layout("qwen3-8b", 8, 80) == Layout("vllm", 4, 1, 4, 1, "nccl")
    assert layout("qwen3-8b", 8, 80, "engine.gpus=2", "engine.tensor_parallel=2") == Layout("vllm", 1, 2, 6, 1, "nccl")
    assert layout("qwen3-8b", 4, 80, "engine.servers=http://a:1") == Layout("vllm", 1, 0, 4, 1, "disk")
    assert layout("qwen3-8b", 8, 80, training=False) == Layout("vllm", 8, 1, 0, 1, "disk")
    assert layout("qwen3-30b-a3b", 16, 80) == Layout("vllm", 2, 2, 12, 1, "nccl")
    assert layout("qwen3-30b-a3b", 8, 141) == Layout("vllm", 2, 1, 6, 1, "nccl")


@pytest.mark.parametrize(
    ("gpus", "override", "error"),
    [
        (0, "learner.gpus=2", "learner.gpus: 2 GPUs are asked for, and there are 0"),
        (4, "learner.gpus=4", "1 and 4 are more than the 4 GPUs"),
        (8, "engine={gpus: 3, tensor_parallel: 2}", "not a multiple"),
        (2, "steps=1", "take 147 GB, and it has 1 x 80 GB. Give it 3 GPUs, or set learner.lora_rank"),
    ],
)
def test_what_can_never_fit_names_the_setting(gpus, override, error):
    with pytest.raises(BadInput, match=error):
        layout("qwen3-8b", gpus, 80, override)


def test_fewer_rollouts_run_at_once_with_a_heavy_harness_or_a_small_cache():
    assert node_slots([preset("shell"), preset("openclaw")]) < node_slots([preset("shell")])
    assert cache_slots(1000, 2000) == 4 and cache_slots(0, 2000) > 1e6
