# The same job on 4-bit base weights. It needs the `quantize` extra.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: 4bit
data:
  train: tickets.csv
  columns: {prompt: ticket, completion: team}
  eval: 0.15
train:
  epochs: 3
  learning_rate: 1e-3
