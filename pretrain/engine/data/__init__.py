"""Loading the batches of each step, and moving them to the device."""
