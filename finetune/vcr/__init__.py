"""Multiple choice with rationales, as on VCR, or without them, as on A-OKVQA."""
