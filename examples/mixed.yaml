# One small model learns shell chores inside the real Claude Code and the real Codex, on a CPU.
run_dir: ../runs/mixed
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: chores/train.jsonl
eval_tasks: chores/test.jsonl
eval_every: 5
harnesses:
  - {name: claude-code, trimmed: true, max_turns: 3}
  - {name: codex, trimmed: true}

# This model has never seen a tool call. It learns their form from other chores than those it is scored on.
warm_start:
  tasks: chores/warm.jsonl
  batch_size: 4
  learning_rate: 1.0e-4

steps: 15
tasks_per_step: 4
group_size: 8
learning_rate: 2.0e-5
max_new_tokens: 48
context_length: 2048
max_staleness: 1
sandbox:
  slots: 24
