"""Models that others released, turned into ours."""
