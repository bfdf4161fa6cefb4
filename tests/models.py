"""Tiny models with random weights, and tokenizers made on the spot."""

from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 420
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
SPECIAL = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"norm_topk_prob": True},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def tiny_model(kind="llama", seed=0, **overrides):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "pad_token_id": None,
        "bos_token_id": 0,
        "eos_token_id": 3,
    }
    if "moe" in kind:
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    shape |= FAMILIES.get(kind, {})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | overrides)).eval()


def plain_logprobs(model, prompt, output, temperature=1.0):
    """What `transformers` alone gives for one sequence."""
    ids = torch.tensor([*map(int, prompt), *map(int, output)], device=model.device)
    logits = model(ids[None]).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]


def tiny_tokenizer(template=CHATML, special=(), eos="<|im_end|>", markup=MARKUP):
    """Byte-level BPE that knows a few words, so that a text has more than one spelling in tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, special_tokens=[*SPECIAL, *special])
    backend.train_from_iterator(["hello", "user", "assistant", "system", "the name and arguments of a tool"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos)
    tokenizer.add_tokens(list(markup))
    tokenizer.chat_template = template
    return tokenizer


def real_template(family):
    """TRL ships the chat templates of the real model families."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{family}.jinja").read_text()


def save_tiny_model(folder, kind="llama", **overrides):
    tiny_model(kind, **overrides).save_pretrained(folder)
    tiny_tokenizer(markup=()).save_pretrained(folder)
    return folder
