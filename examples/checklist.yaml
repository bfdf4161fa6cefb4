# A small model learns to book a hotel in three tool calls, from a scenario alone, on a CPU.
# Each step of the scenario is an item of its checklist. Held-out tasks score 1 only if the whole booking is made.
run_dir: ../runs/checklist
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: hotel/train.yaml
eval_tasks: hotel/test.yaml  # other cities, and other words
eval_samples: 4
harnesses:
  # This model has never seen a tool call, so its replies are held to their form.
  - {name: tools, max_turns: 3, config: {tool_choice: required}}
checklist:
  weight: 1  # 0 leaves only the outcome

steps: 10
tasks_per_step: 2
group_size: 8
learning_rate: 4.0e-5
max_new_tokens: 32
context_length: 2048
max_staleness: 1
