# Teaches the model to prefer a polite reply. Both replies are made from the ticket's row. Watch `margin` rise.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dpo
data:
  train: tickets.csv
  columns:
    prompt: ticket
    chosen: Thanks for writing. Our {team} team will help you today.
    rejected: I cannot help with that. Ask {team}.
  eval: 0.1
train:
  batch_size: 4
  learning_rate: 1e-4
