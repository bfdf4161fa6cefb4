# Sixteen 80 GB GPUs, or eight of 141 GB. Batch and context are those of ClawGym II (arXiv 2608.16798).
# For its PPO: algorithm=ppo tasks_per_step=256 group_size=1, and twice the GPUs for the learner.
#   arborl check examples/qwen3-30b-a3b.yaml tasks=YOUR_TASKS --sample 20
run_dir: ../runs/qwen3-30b-a3b
model: Qwen/Qwen3-30B-A3B-Thinking-2507 # the release of this model whose configuration allows 64K
tasks: chores/train.jsonl
harnesses: [claude-code, openclaw]

steps: 200
tasks_per_step: 32
group_size: 8
learning_rate: 1.0e-6
context_length: 65536
engine:
  kind: vllm
