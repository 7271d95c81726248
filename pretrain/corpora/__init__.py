"""Caption files as records, and the generated scenes."""
