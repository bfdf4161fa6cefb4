"""A trainer to and from disk. Each rank writes a share of the tensors, whole, so any number of ranks can read them.

model-*.safetensors, config.json, the processor    for `from_pretrained`, with any adapters merged in
adapter/                                           under LoRA, for `peft` and vLLM
state/rank-*.safetensors                           the optimisers, adapters and critic, for a resume
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from learner import ranks
from learner.network import Network
from learner.update import Trainer
from trees.errors import BadInput
from trees.lora import ADAPTER, ALPHA
from trees.model_folder import ORIGIN_FILE, ModelFolder
from trees.storage import filling, is_there, matching, sync

Named = Iterable[tuple[str, Tensor]]
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@dataclass
class Snapshot:
    """This rank's share, copied to the CPU. Training can go on while it is written."""

    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by file
    writers: list[Callable[[Path], object]] = field(default_factory=list)  # of the small files

    def write(self, destination: Path) -> None:
        with filling(destination) as folder:
            self._write(folder)

    def _write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in list(self.tensors):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            save_file(self.tensors.pop(name), folder / name, {"format": "pt"})
            sync(folder / name)
        for write in self.writers if not ranks.rank() else ():
            write(folder)

    def add(self, named: Named, files: list[str]) -> dict[str, str]:
        """Rank n writes the nth file, and each tensor goes to the smallest so far. Returns where each went."""
        sizes, places = [0] * len(files), {}
        for name, tensor in named:
            owner = sizes.index(min(sizes))
            sizes[owner], places[name] = sizes[owner] + tensor.nbytes, files[owner]
            if owner == ranks.rank():
                copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                self.tensors.setdefault(files[owner], {})[name] = copy
        return places

    def add_model(self, network: Network, model: ModelFolder, dtype: torch.dtype) -> "Snapshot":
        count, source = ranks.count(), network.policy.model
        shards = [f"model-{rank + 1:05d}-of-{count:05d}.safetensors" for rank in range(count)]
        index = {
            "metadata": {},
            "weight_map": self.add(exported(network, dtype), shards if count > 1 else ["model.safetensors"]),
        }
        config: Any = deepcopy(source.config)
        config.dtype, config.architectures = dtype, [type(source).__name__]
        tokenizer: Any = AutoTokenizer
        self.writers += [config.save_pretrained, source.generation_config.save_pretrained]
        self.writers.append(lambda folder: tokenizer.from_pretrained(model.path).save_pretrained(folder))
        if network.policy.tower:
            self.writers.append(lambda folder: _copy_processor(model.path, folder))
        self.writers.append(lambda folder: (folder / ORIGIN_FILE).write_text(json.dumps({"name": model.name})))
        if count > 1:
            self.writers.append(lambda folder: (folder / "model.safetensors.index.json").write_text(json.dumps(index)))
        return self

    def add_adapter(self, network: Network, model: ModelFolder) -> "Snapshot":
        names = {name: network.model_name(name).replace(f".{ADAPTER}.", ".") for name in network.masters.trained}
        adapters = ((f"base_model.model.{names[name]}", ranks.whole(w)) for name, w in network.masters.trained.items())
        self.add(adapters, ["adapter/adapter_model.safetensors"])
        config = deepcopy(network.policy.model.peft_config[ADAPTER])
        config.base_model_name_or_path = str(model.path)
        self.writers.append(lambda folder: config.save_pretrained(folder / "adapter"))
        return self


def checkpoint_of(trainer: Trainer, model: ModelFolder) -> Snapshot:
    policy, adapted = trainer.policy, bool(trainer.settings.lora_rank)
    snapshot = Snapshot().add_model(policy, model, policy.dtype if adapted else torch.float32)
    state = ((name, ranks.whole(tensor)) for name, tensor in _state(trainer))
    snapshot.add(state, [f"state/rank-{rank}.safetensors" for rank in range(ranks.count())])
    return snapshot.add_adapter(policy, model) if adapted else snapshot


def engine_weights_of(trainer: Trainer, model: ModelFolder) -> Snapshot:
    """Under LoRA, the adapters alone."""
    if trainer.settings.lora_rank:
        return Snapshot().add_adapter(trainer.policy, model)
    return Snapshot().add_model(trainer.policy, model, trainer.policy.dtype)


def exported(network: Network, dtype: torch.dtype, whole: Callable[[Tensor], Tensor] = ranks.whole) -> Named:
    """The policy's weights one at a time, with adapters merged in, named and shaped as the model was published."""
    weights, model = network.masters.weights, network.policy.model
    for name, weight in weights.items():
        if ".lora_" in name:
            continue
        stem, adapted, _ = name.partition(".base_layer.weight")
        if adapted:
            down, up = (whole(weights[f"{stem}.lora_{side}.{ADAPTER}.weight"]).float() for side in "AB")
            tensor = (whole(weight) + ALPHA / len(down) * up @ down).to(dtype)
        else:
            tensor = whole(weight.detach().to(dtype))
        plain = network.model_name(name).replace(".base_layer.", ".")
        yield from revert_weight_conversion(model, {plain: tensor}).items()
    for name, weight in network.policy.tower.weights().items() if network.policy.tower else ():
        yield from revert_weight_conversion(model, {name: whole(weight.detach().to(dtype))}).items()
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():  # such as a router's biases
        yield from revert_weight_conversion(model, {name: whole(buffer)}).items() if name in stored else ()


def _copy_processor(source: Path, folder: Path) -> None:
    for name in PROCESSOR_FILES:
        if is_there(source / name):
            shutil.copyfile(source / name, folder / name)


@torch.no_grad()
def restore(trainer: Trainer, checkpoint: Path) -> None:
    """The policy's own weights, unless they are adapters, have come from the checkpoint already."""
    files: list[Any] = [safe_open(path, "pt") for path in matching(checkpoint, "state/*.safetensors")]
    stored = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    for role, network in _networks(trainer):
        masters = network.masters
        for name, weight in masters.trained.items():
            if f"{role}/step/{name}" in stored:
                step, *moments = (stored[key := f"{role}/{kind}/{name}"].get_tensor(key) for kind in MOMENTS)
                placed = [step.to(network.device), *(ranks.like(moment, weight) for moment in moments)]
                masters.optimizer.state[weight] = {
                    kind: value.clone() for kind, value in zip(MOMENTS, placed, strict=True)
                }
            if _stores_weights(trainer, network):
                if (key := f"{role}/weight/{name}") not in stored:
                    raise BadInput(f"{checkpoint}: the checkpoint has no {key}")
                weight.copy_(ranks.like(stored[key].get_tensor(key), weight))
        masters.refresh()


def _state(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    for role, network in _networks(trainer):
        for name, weight in network.masters.trained.items():
            own = {"weight": weight} if _stores_weights(trainer, network) else {}
            for kind, tensor in (own | network.masters.optimizer.state.get(weight, {})).items():
                yield f"{role}/{kind}/{name}", tensor


def _networks(trainer: Trainer) -> list[tuple[str, Network]]:
    return [("policy", trainer.policy), *([("critic", trainer.critic)] if trainer.critic else [])]


def _stores_weights(trainer: Trainer, network: Network) -> bool:
    return network is trainer.critic or bool(trainer.settings.lora_rank)
