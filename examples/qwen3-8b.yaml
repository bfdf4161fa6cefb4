# Eight 80 GB GPUs: four train, and four run vLLM. Batch and context are those of ClawGym II (arXiv 2608.16798).
#   arborl check examples/qwen3-8b.yaml tasks=YOUR_TASKS --sample 20
run_dir: ../runs/qwen3-8b
model: Qwen/Qwen3-8B
tasks: chores/train.jsonl
harnesses: [claude-code, openclaw]

steps: 200
tasks_per_step: 32
group_size: 8
learning_rate: 1.0e-6
context_length: 40960 # the paper has 64K, and this is the most that the model's configuration allows
engine:
  kind: vllm
