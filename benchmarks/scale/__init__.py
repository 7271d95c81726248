"""How the costs grow with millions of images."""
