"""The keys of a VCR recipe, and the shipped recipes."""
