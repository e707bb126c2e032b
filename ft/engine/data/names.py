"""The names that people give to columns, in order of preference."""

import re
from functools import lru_cache

SYNONYMS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "inputs"),
    "completion": ("completion", "response", "answer", "output", "solution", "assistant", "reply", "target", "targets"),
    "text": ("text", "content", "document"),
    "chosen": ("chosen", "preferred", "response_chosen", "chosen_response"),
    "rejected": ("rejected", "dispreferred", "response_rejected", "rejected_response"),
    "label": ("label", "kto_tag", "desirable"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions", "toolconfig", "tool_config"),
    "images": ("images", "image"),
}
# The rows of services and other tools, for where the names above make no row. The first that fits is taken.
SERVICE_PAIRS = (
    {"prompt": "input", "chosen": "preferred_output", "rejected": "non_preferred_output"},
    {"prompt": "prompt_messages", "chosen": "chosen_messages", "rejected": "rejected_messages"},
    {"prompt": "prompt", "chosen": "chosen_messages", "rejected": "rejected_messages"},
    {"chosen": "chosen_messages", "rejected": "rejected_messages"},
    {"chosen": "messages", "rejected": "rejected_messages"},
    {"chosen": "messages", "rejected": "rejected_response"},
    {"prompt": "query", "chosen": "response", "rejected": "rejected_response"},
    {"messages": "contents", "candidates": "completions"},
)
SERVICE_ANSWERS = (
    {"messages": "contents"},
    {"messages": "interactions"},
    {"prompt": "input_text", "completion": "output_text"},
    {"prompt": "text_input", "completion": "output"},
    {"prompt": "article", "completion": "summary"},
    {"prompt": "message_1", "completion": "message_2"},
    {"segments": "segments"},
)
# Goes after the prompt, as Alpaca's `input` does.
CONTEXT = ("input", "context")
# Beside `text`, one of these is probably what the user wants predicted.
LIKELY_ANSWERS = (
    *SYNONYMS["completion"],
    *("label", "labels", "label_text", "category", "class", "intent", "sentiment", "topic", "tag", "summary"),
    *("translation", "rating", "score"),
)
# Beside a picture and no prompt, one of these is what the model should say of it.
PICTURE_ANSWERS = (*LIKELY_ANSWERS, "caption", "description", "text", "transcription", "ground_truth")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
KNOWN_COLUMNS = frozenset(["input_ids"]).union(*SYNONYMS.values(), CONTEXT, LIKELY_ANSWERS)
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|uuid|url|source|meta|metadata|date|timestamp|title|author|lang|language|path|file|split)"
    r"|unnamed.*|row|n|no|nr|#"
)


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalises a column's name: letter case, spaces and dashes."""
    return re.sub(r"[\s-]+", "_", name.strip().lstrip("\ufeff").lower())


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(fold(name)))
