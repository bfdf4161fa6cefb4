# One 24 GB GPU. Under LoRA the sampler and the learner share one copy of the model.
#   arborl check examples/one-gpu.yaml tasks=YOUR_TASKS --sample 20
run_dir: ../runs/one-gpu
model: Qwen/Qwen3-4B-Instruct-2507
tasks: chores/train.jsonl
harnesses:
  - {name: claude-code, trimmed: true, max_turns: 20}

steps: 100
tasks_per_step: 8
group_size: 8
learning_rate: 1.0e-5
context_length: 8192
max_new_tokens: 1024
engine:
  cache_tokens: 16384
learner:
  lora_rank: 32
