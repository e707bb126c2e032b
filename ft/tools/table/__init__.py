"""A user's table, read once and written back with columns added. It knows nothing of what fills them."""
