"""An unpatched `transformers` model, run on trees. A model that would not be exact is refused."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from trees.attention import Attention, forest_attention
from trees.errors import BadInput
from trees.forest import merge
from trees.model_folder import ModelFolder, Precision
from trees.records import Tokens, as_tokens


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_dtype(name: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def restrict(logits: Tensor, masks: Sequence[bytes | None]) -> Tensor:
    """Rule out, in each row that has a mask, the tokens whose bits are not set."""
    if not any(masks):
        return logits
    banned = np.zeros(logits.shape, np.bool_)
    for row, mask in enumerate(masks):
        if mask:
            banned[row] = np.unpackbits(np.frombuffer(mask, np.uint8), count=logits.shape[1], bitorder="little") == 0
    return logits.masked_fill(torch.from_numpy(banned).to(logits.device), -torch.inf)


class Policy:
    """A causal language model split into its body, which takes any tree, and its head."""

    def __init__(self, model: PreTrainedModel, context_length: int) -> None:
        self.model = model.eval()  # dropout would make the learner differ from the sampler
        self.head = model.get_output_embeddings()
        self.device = model.device
        if obstacle := _obstacle(model, context_length) or self._switch_to_trees():
            raise BadInput(f"model: this {model.config.model_type} cannot be run exactly on trees: {obstacle}")

    @classmethod
    def load(cls, folder: ModelFolder, device: torch.device, dtype: torch.dtype) -> "Policy":
        logging.disable_progress_bar()
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(folder.path, dtype=dtype, output_loading_info=True)
        except (OSError, ValueError) as error:
            raise BadInput(f"model: {folder.path} does not load as a causal language model: {error}") from error
        model, report = loaded
        if report["missing_keys"]:  # `transformers` would fill them with noise
            raise BadInput(f"model: {folder.path} has no weights for {min(report['missing_keys'])}")
        return cls(model.to(device), folder.context_length)

    def hidden(self, tokens: Tokens, depths: Tokens, attention: Attention) -> Tensor:
        """The last hidden state of each token, as [tokens, width]."""
        ids, positions = (torch.tensor(row, dtype=torch.long, device=self.device)[None] for row in (tokens, depths))
        body = self.model.base_model
        return body(input_ids=ids, position_ids=positions, use_cache=False, tree=attention).last_hidden_state[0]

    @torch.no_grad()
    def _switch_to_trees(self) -> str | None:
        """Switch the attention, and try it: a branch packed after another must come out as it does alone."""
        first, second = as_tokens(range(3, 15)), as_tokens([3, 4, 5, *range(20, 25)])
        alone = self.model(torch.tensor(second, dtype=torch.long, device=self.device)[None]).logits[0].float()
        self.model.set_attn_implementation("tree")
        forest, paths = merge([first, second])
        attention, layers = forest_attention(forest, self.device, self.model.dtype), set()

        def counted(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            layers.add(layer)
            return attention(layer, query, key, value, scale)

        packed = self.head(self.hidden(forest.tokens, forest.depths, counted)[paths[1].tolist()]).float()
        if len(layers) != self.model.config.get_text_config().num_hidden_layers:
            return "some of its layers are not attention"
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.15
        if (packed - alone).norm() > tolerance * alone.norm():
            return "its logits on a tree differ from those on a sequence"
        return None


def _obstacle(model: PreTrainedModel, context_length: int) -> str | None:
    """What a short trial could miss, because it shows only in long sequences or at large values."""
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    if not model.is_backend_compatible() or any(isinstance(m, torch.nn.Conv1d) for m in model.modules()):
        return "its layers mix tokens in a way of their own"
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < context_length:
        return f"it has a sliding window. Set context_length to {window} or less"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its positions are scaled by the length of the batch"
    if any(getattr(config, name, None) for name in ("attn_logit_softcapping", "final_logit_softcapping")):
        return "it caps its logits"
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return "it has attention sinks"
    return None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, tree: Attention, **options: Any
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return tree(module.layer_idx, query, key, value, options.get("scaling"))[None], None


AttentionInterface.register("tree", _attend)
