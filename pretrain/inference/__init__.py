"""Running a model over many pairs of a photograph and a text. docs/inference.md describes the commands."""
