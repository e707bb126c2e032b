# Routes support tickets to a team. The tickets are model-written. This takes a few minutes on a laptop's CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.csv
  columns: {prompt: ticket, completion: team}
  system: "Route the ticket to one team: billing, access, bugs or shipping. Reply with the team only."
  eval: 0.15
train:
  epochs: 3
  learning_rate: 1e-3
  eval_every: 9
