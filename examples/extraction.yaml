# Pulls five fields out of messages to a bus company's lost-property desk. The messages are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: lost_property.csv
  columns: {prompt: message, completion: [name, item, colour, line, day]}
  eval: 0.1
train:
  epochs: 3
  learning_rate: 1e-3
