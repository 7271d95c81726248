"""Images as regions: boxes, features and class scores, extracted or imported."""
