"""The layouts of caption and box files: a small reader for each."""
