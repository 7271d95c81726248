"""Plain forms of what the commands compute and write."""

import csv
import json

import numpy as np
import pytest

NAMES = [f"p{number}.png" for number in range(7)]
both_models = pytest.mark.parametrize("kind", ["siglip", "trained"])


def image_vectors(model, corpus):
    return model.embed_images([corpus.images / name for name in NAMES])


def ranking(similarities):
    return [NAMES[number] for number in np.argsort(-similarities)]


def rows_of(folder):
    """As another program would read an index."""
    names = list(map(json.loads, (folder / "images.jsonl").read_text().splitlines()))
    return list(zip(names, np.load(folder / "vectors.npy"), strict=True))


def assert_holds(folder, model, images):
    names, vectors = zip(*rows_of(folder), strict=True)
    assert sorted(names) == sorted(path.name for path in images.iterdir()) and vectors[0].dtype == np.float16
    np.testing.assert_allclose(vectors, model.embed_images([images / name for name in names]), atol=2e-3)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
