"""The commands behind the speed and learning figures in docs/. Run them from the checkout."""
