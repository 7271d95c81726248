"""The keys of a grounding recipe, and the shipped recipes."""
