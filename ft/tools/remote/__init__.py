"""Asking a model behind OpenAI's API, in `ft predict`, `ft eval` and `ft synth`. Nothing here imports torch."""
