"""`evaluate --foils` for a model with vectors. It is here for the fixtures' dual encoder."""

import json
from itertools import permutations

import numpy as np

from tests.dual_encoders import TEXTS
from tests.pretrain.inference.search.helpers import NAMES


def test_foils_are_also_scored_by_the_vectors_and_by_the_encoder(vil_pretrain, corpus, tmp_path):
    asked = [(name, *texts) for name in NAMES[:2] for texts in permutations([*TEXTS[:2], "a star"], 2)][1:-2]
    items = [dict(zip(("filename", "caption", "negative_caption"), each, strict=True)) for each in asked]
    for number, item in enumerate(items):  # a category each, so that every verdict shows
        (tmp_path / f"{number}.json").write_text(json.dumps([item]))
    flags = ["evaluate", corpus.folder / "trained", "--shards", corpus.shards, "--foils", tmp_path]
    found = json.loads(vil_pretrain(*flags, "--json", "--batch_size", 4).out)

    other = {NAMES[0]: NAMES[1], NAMES[1]: NAMES[0]}
    for key, kind in ("vectors_foils", "trained"), ("encoder_foils", "siglip"):
        model, hits = corpus.models[kind][1], []
        for name, *texts in asked:
            images = model.embed_images([corpus.images / name, corpus.images / other[name]])
            hits.append(np.greater(*model.embed_texts(texts) @ images.T).tolist())
        categories = [found[key]["sugarcrepe"][str(number)] for number in range(len(asked))]
        assert [[each["accuracy"], each["accuracy_shuffled"]] for each in categories] == hits
        assert 0 < np.mean(hits) < 1
    assert "By the encoder alone" in vil_pretrain(*flags).out
