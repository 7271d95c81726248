"""The keys of a retrieval recipe, and the shipped recipes."""
