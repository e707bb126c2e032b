"""Answers that are JSON: their schema, their spelling, and the grammar that holds a model to both."""
