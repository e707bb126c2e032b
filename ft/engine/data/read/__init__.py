"""From bytes to records. Each row is read on its own, and text stays text."""
