# A small vision model learns where to click, on MiniWoB++ in real Chromium, on a CPU. It needs the extra `gui`.
run_dir: ../runs/gui
model: HuggingFaceTB/SmolVLM-256M-Instruct
harnesses: [gui]
worlds:
  web:
    devices: {urls: "browser://", copies: 6, actions: [click], grid: 10}
    options: {task: click-tab} # "Click on Tab #2."
    max_steps: 1
tasks: gui/train.jsonl
eval_tasks: gui/test.jsonl
eval_samples: 2

# This model has never written an action. It learns their form on another task, which has no tabs.
warm_start:
  tasks: gui/warm.jsonl
  epochs: 2
  batch_size: 4
  learning_rate: 1.0e-4

algorithm: gigpo
steps: 16
tasks_per_step: 4
group_size: 8
learning_rate: 3.0e-5
max_new_tokens: 8
context_length: 512
max_staleness: 1
sandbox:
  slots: 12
