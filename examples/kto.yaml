# Learns from replies that are each marked good or bad; they are model-written. Watch the two rewards part.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: kto
data: rated_replies.csv
train:
  epochs: 2
  learning_rate: 2e-4
