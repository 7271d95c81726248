"""One plug-in of each kind. docs/extending.md walks through them."""
