# The model samples answers, and learns from those that name the right team in few words. Watch `reward` rise.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: grpo
data:
  train: tickets.csv
  columns: {prompt: "Ticket: {ticket}\nWhich team should handle it: billing, access, bugs or shipping?"}
grpo:
  rewards:
    - rewards.py:names_the_team
    - {name: length, args: {target: 8}}
  max_new_tokens: 8
train:
  batch_size: 2
  max_steps: 30
  learning_rate: 3e-4
