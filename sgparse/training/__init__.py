"""Trains the parser's weights. The only part of sgparse that needs torch and transformers."""
