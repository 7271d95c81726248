"""Grounding of referring expressions, as on RefCOCO, RefCOCO+ and RefCOCOg."""
