# Errands of two commands, which a small model nearly always fails, so that plain GRPO has little to learn from.
# The rigger does one of the commands for it, and takes that away as it improves. Held-out errands get no help.
run_dir: ../runs/rig
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: errands/train.jsonl
eval_tasks: errands/test.jsonl
harnesses:
  - {name: shell, max_turns: 2}
rig: {harden: false}  # rig=false is plain GRPO

steps: 18
tasks_per_step: 4
group_size: 8
learning_rate: 3.0e-5
max_new_tokens: 20
timeout: 120
max_staleness: 1
