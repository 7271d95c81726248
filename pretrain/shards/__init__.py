"""Indexed webdataset tars, and the order in which they are read."""
