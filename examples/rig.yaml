# Errands of three commands, which a small model nearly always fails, so that plain GRPO has little to learn from.
# The rigger does the first commands for it, and takes them away as it improves. Held-out errands get no help.
run_dir: ../runs/rig
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: errands/train.jsonl
eval_tasks: errands/test.jsonl
harnesses:
  - {name: shell, max_turns: 3}
rig: {harden: false}  # rig=false is plain GRPO

steps: 20
tasks_per_step: 4
group_size: 8
learning_rate: 2.0e-5
max_new_tokens: 24
timeout: 60
max_staleness: 1
