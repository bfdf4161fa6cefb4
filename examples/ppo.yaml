# The demo's chores with PPO: one rollout of each task, and a critic in place of groups. It runs on a CPU.
run_dir: ../runs/ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: chores/train.jsonl
eval_tasks: chores/test.jsonl
eval_samples: 2
harnesses:
  - {name: shell, max_turns: 3}

algorithm: ppo
steps: 20
tasks_per_step: 32
group_size: 1
learning_rate: 2.0e-5
max_new_tokens: 32
timeout: 120
max_staleness: 1
learner:
  critic_warmup: 3
