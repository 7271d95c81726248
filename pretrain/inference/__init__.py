"""Running a model over many images and texts. See docs/inference.md and docs/search.md."""
