"""Shipped recipes, and the reading of a recipe from a YAML file and dotted flags."""
