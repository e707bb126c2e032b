"""A pytest plugin that hides every package which ft does not need, so that a test which imports one fails here too."""

import sys

sys.modules |= dict.fromkeys(("bitsandbytes", "gguf", "hypothesis", "sentencepiece", "tensorboard"))
