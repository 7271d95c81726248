"""The paper's experiments, at the size that two cores allow."""
