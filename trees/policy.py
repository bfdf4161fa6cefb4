"""An unpatched `transformers` model, run on trees. What trees cannot hold runs path by path, or is refused."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.utils import logging

from trees.attention import LARGEST_HEAD, Attention, forest_attention
from trees.errors import BadInput
from trees.forest import merge
from trees.model_folder import ModelFolder, Precision
from trees.records import Tokens, as_tokens
from trees.routing import Routing
from trees.shape import Shape
from trees.vision.lenses import Lens, load_lens
from trees.vision.sight import Sight
from trees.vision.tower import Tower

PLAIN_LAYERS = {"full_attention", "sliding_attention"}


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
    """A causal language model split into its body, which takes any tree, its head, and any vision tower."""

    def __init__(self, model: PreTrainedModel, context_length: int, lens: Lens | None = None) -> None:
        self.model: Any = model.eval()  # dropout would make the learner differ from the sampler
        self.body: Any = model.get_decoder() if lens else getattr(model, "model", model.base_model)
        self.tower = Tower(model, lens) if lens else None
        self.head: Any = model.get_output_embeddings()
        self.shape = Shape.of(model.config.to_dict())
        self.routing = Routing(model, self.shape.layers)
        self._own_attention, self.on_trees = model.config.get_text_config()._attn_implementation, False
        if obstacle := _obstacle(model, context_length) or self._try(context_length):
            raise BadInput(f"model: this {model.config.model_type} cannot be trained exactly: {obstacle}")

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    @classmethod
    def load(cls, folder: ModelFolder, device: torch.device, dtype: torch.dtype | str = "auto") -> "Policy":
        logging.disable_progress_bar()
        try:
            # Where the `kernels` package is installed, `transformers` would fetch code from the hub and run it.
            options = {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
            kind = AutoModelForImageTextToText if (lens := load_lens(folder)) else AutoModelForCausalLM
            loaded: Any = kind.from_pretrained(folder.path, **options)
        except (OSError, ValueError) as error:
            raise BadInput(f"model: {folder.path} does not load as a causal language model: {error}") from error
        model, report = loaded
        if report["missing_keys"]:  # `transformers` would fill them with noise
            raise BadInput(f"model: {folder.path} has no weights for {min(report['missing_keys'])}")
        return cls(model.to(device), folder.context_length, lens)

    def hidden(self, tokens: Tokens, depths: Tokens, attention: Attention | None, sight: Sight | None = None) -> Tensor:
        """The last hidden state of each token, as [tokens, width]. Off trees, the tokens are one whole path."""
        ids, positions = (torch.tensor(row, dtype=torch.long, device=self.device)[None] for row in (tokens, depths))
        tree = {"position_ids": positions, "tree": attention} if self.on_trees else {}
        inputs = (
            sight.inputs(self.tower, self.body.get_input_embeddings(), ids)
            if sight and self.tower
            else {"input_ids": ids}
        )
        return self.body(use_cache=False, **tree | inputs).last_hidden_state[0]

    def use_trees(self, on: bool) -> None:
        (self.body if self.tower else self.model).set_attn_implementation("tree" if on else self._own_attention)
        self.on_trees = on

    @torch.no_grad()
    def _try(self, context_length: int) -> str | None:
        """Take to trees if a branch that is packed after another comes out as it does alone."""
        first, second = as_tokens(range(3, 15)), as_tokens([3, 4, 5, *range(20, 25)])
        from_head = list[Tensor]()
        with self.head.register_forward_hook(lambda *call: from_head.append(call[-1].clone())):
            alone = self.model(torch.tensor(second, dtype=torch.long, device=self.device)[None]).logits[0].float()
        if not all(torch.equal(logits[0].float(), alone) for logits in from_head):  # exactly: a cap barely shows
            return "it changes its logits after the head"

        def agrees(hidden: Tensor) -> bool:
            tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.15
            fits = hidden.shape[-1] == self.head.weight.shape[-1]
            return fits and bool((self.head(hidden).float() - alone).norm() <= tolerance * alone.norm())

        if _is_all_attention(self.body):
            self.use_trees(True)
            forest, paths = merge([first, second])
            attention, windows = forest_attention(forest, self.device, self.model.dtype), []

            def watched(layer: int, *arguments: Any) -> Tensor:
                windows.append((layer, min(arguments[-1] or context_length, context_length)))
                return attention(layer, *arguments)

            with suppress(TypeError, AttributeError, NotImplementedError):  # it calls attention in a way of its own
                packed = self.hidden(forest.tokens, forest.depths, cast(Attention, watched))[paths[1].tolist()]
                if windows == _windows(self.model, context_length) and agrees(packed):
                    return None
            self.use_trees(False)
        if self.tower:
            return "a model that sees must run on trees"
        if not agrees(self.hidden(second, second, None)):
            return "it changes its states before the head"
        longer = as_tokens([*second, *range(25, 60)])
        return None if agrees(self.hidden(longer, longer, None)[: len(second)]) else "its tokens see later ones"


def _obstacle(model: PreTrainedModel, context_length: int) -> str | None:
    """What a short trial could miss, because it shows only in long sequences or at large values."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}  # one set, or one for each kind of layer
    if any(isinstance(one, dict) and one.get("rope_type") in ("dynamic", "longrope") for one in (rope, *rope.values())):
        return "its positions are scaled by the length of the batch"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its logits"
    if (kept := _keys_kept(config) or context_length) < context_length:  # ties fall differently as a sequence grows
        return f"it attends to only its best {kept} keys. Set context_length to {kept} or less"
    return None


def _keys_kept(config: Any) -> int | None:
    """By attention that looks at only its top k."""
    own = config.to_dict()
    if set(own.get("layer_types") or ["any"]) <= PLAIN_LAYERS:  # the others are the ones that have an indexer
        return own.get("keep_window_size")
    blocks = own.get("index_topk_blocks", 0) * own.get("index_block_size", 0)
    return own.get("index_topk") or own.get("keep_window_size") or blocks


def _is_all_attention(model: PreTrainedModel) -> bool:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return (
        kinds <= PLAIN_LAYERS
        and model.is_backend_compatible()
        and not any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
        and not any(name.endswith(".sinks") for name, _ in model.named_parameters())
    )


def _windows(model: PreTrainedModel, context_length: int) -> list[tuple[int, int]]:
    """How far each layer sees, by the configuration. A model may put that into its mask, which trees never get."""
    config = model.config.get_text_config()
    window = min(getattr(config, "sliding_window", None) or context_length, context_length)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return list(enumerate(window if kind == "sliding_attention" else context_length for kind in kinds))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, tree: Attention, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or query.shape[-1] > LARGEST_HEAD:
        raise NotImplementedError("trees take no mask of the model's own, and no head that the flash kernels refuse")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree(module.layer_idx, query, key, value, options.get("scaling"), options.get("sliding_window"))[None], None


AttentionInterface.register("tree", _attend)
