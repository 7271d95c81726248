"""Shipped recipes for the detector, and their keys."""
