# A small vision model learns where to click, on MiniWoB++ in real Chromium, on a CPU. It needs the extra `gui`.
run_dir: ../runs/gui
model: HuggingFaceTB/SmolVLM-256M-Instruct
harnesses: [gui]
worlds:
  web: &web
    devices: {urls: "browser://", copies: 6, actions: [click], grid: 10}
    options: {task: focus-text} # the goal is always the same, so only the screen tells where the box is
    max_steps: 2
  one-click: {<<: *web, max_steps: 1} # for the held-out tasks: a second try would pay for guessing
tasks: gui/train.jsonl
eval_tasks: gui/test.jsonl
eval_samples: 3

# This model has never written an action. It learns their form, and roughly where things are, on other screens.
warm_start:
  tasks: gui/warm.jsonl
  epochs: 8
  batch_size: 4
  learning_rate: 2.0e-4

algorithm: gigpo
steps: 16
tasks_per_step: 8
group_size: 4
learning_rate: 4.0e-5
learner: {schedule: linear}
max_new_tokens: 8
context_length: 512
max_staleness: 1
sandbox:
  slots: 12
