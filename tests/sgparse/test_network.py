import numpy as np
import pytest
import torch

from sgparse.network import Network
from sgparse.training.model import ModelConfig, ParserModel
from sgparse.weights import SHIPPED, Weights

SENTENCES = [
    "a cat",
    "two men in red shirts ride horses along a sandy beach near some tall zorblatt trees at dusk",
    "dog",
    "a cup on a table",
    "the ear of a cow",
]


def test_numpy_gives_the_logits_of_the_torch_model():
    weights = Weights.load(SHIPPED)
    model = ParserModel(ModelConfig(), weights.vocabulary.known, len(weights.lexicon.templates)).eval()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.parameters.items()})
    sentences = [sentence.split() for sentence in SENTENCES]
    inputs = weights.vocabulary.encode(" ".join(SENTENCES).split())
    batch = Network(weights.parameters).read(*inputs, [len(words) for words in sentences])

    for words, scores in zip(sentences, batch, strict=True):
        ids, vectors = (torch.from_numpy(array)[None] for array in weights.vocabulary.encode(words))
        every = np.arange(len(words))
        pairs = torch.tensor([(0, subject, target) for subject in every for target in every])
        with torch.no_grad():
            expected = model(ids, vectors, pairs)
        found = (
            scores.object_tags[None],
            scores.attribute_tags[None],
            scores.links("attribute", every, every)[None],
            scores.links("relationship", every, every)[None],
            *scores.predicates(pairs[:, 1].numpy(), pairs[:, 2].numpy()),
        )
        for name, ours, theirs in zip(expected._fields, found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=2e-4, err_msg=name)


def test_weights_of_another_format_are_refused(tmp_path):
    np.savez(tmp_path / "weights.npz", format_version=99)
    with pytest.raises(ValueError, match="weights format 99"):
        Weights.load(tmp_path / "weights.npz")
