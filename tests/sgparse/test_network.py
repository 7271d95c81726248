import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sgparse.model.network import Network
from sgparse.model.sentences import Structure
from sgparse.model.weights import SHIPPED, SHIPPED_FAST, Weights
from sgparse.training.batches import collate
from sgparse.training.encoder import EncoderModel
from sgparse.training.examples import Example
from sgparse.training.model import ModelConfig, ParserModel
from sgparse.training.train import TrainConfig

TEXTS = [
    "a cat",
    "two men in red shirts ride horses along a sandy beach near some tall zorblatt trees at dusk",
    "dog",
    "a cup on a table",
    "the ear of a cow",
]
SENTENCES = [text.split() for text in TEXTS]


def read(weights, sentences):
    return Network(weights.parameters, weights.vocabulary).read(sentences)


@pytest.fixture(scope="module", params=[SHIPPED, SHIPPED_FAST], ids=["full", "fast"])
def weights(request):
    return Weights.load(request.param)


def logits(scores, sentence):
    """Everything that the network says of one sentence of a batch, with every word paired with every word."""
    start, length = scores.starts[sentence], scores.lengths[sentence]
    pairs = np.array([(sentence, a, b) for a in range(length) for b in range(length)])
    _, verdicts, templates, pointers = zip(*sorted(scores.predicates(pairs)), strict=True)
    return {
        "object_tags": scores.object_tags[start : start + length],
        "attribute_tags": scores.attribute_tags[start : start + length],
        "attribute_links": scores.links("attribute", pairs),
        "relationship_links": scores.links("relationship", pairs),
        "verdicts": np.array(verdicts),
        "templates": np.array(templates),
        "pointers": np.array(pointers),
    }


@torch.no_grad()
def test_numpy_gives_the_logits_of_the_torch_model(weights):
    model = ParserModel(ModelConfig(), weights.vocabulary.known, len(weights.lexicon.templates)).eval()
    if (up := weights.parameters.get("encoder.layers.0.up.weight")) is not None:
        shape = *up.shape[::-1], TrainConfig.encoder_layers, sum(model.encoded_widths)
        model.encoder = EncoderModel(len(weights.vocabulary.pieces), *shape)
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.parameters.items()})
    scores = read(weights, SENTENCES)

    for sentence, words in enumerate(SENTENCES):
        states = model.read(collate([Example(words, Structure())], weights.vocabulary, weights.lexicon))
        pairs = torch.tensor([(0, a, b) for a in range(len(words)) for b in range(len(words))])
        verdicts, templates, pointers = model.predicates(states, pairs)
        pointer_totals = F.pad(pointers[..., :3], (0, 0, 0, 1)).logsumexp(1).sum(1, keepdim=True)
        expected = {
            "object_tags": model.object_tags(states)[0],
            "attribute_tags": model.attribute_tags(states)[0],
            "attribute_links": model.attribute_links(states).flatten(),
            "relationship_links": model.relationship_links(states).flatten(),
            "verdicts": verdicts,
            "templates": templates.log_softmax(1) - pointer_totals,
            "pointers": pointers.mT,
        }
        for name, found in logits(scores, sentence).items():
            # NumPy rounds states and weights to about three digits.
            np.testing.assert_allclose(found, expected[name].numpy(), rtol=0.02, atol=0.1, err_msg=name)


def test_logits_do_not_depend_on_the_batch(weights):
    together = read(weights, SENTENCES * 20)
    for sentence, words in enumerate(SENTENCES):
        np.testing.assert_equal(logits(together, sentence), logits(read(weights, [words]), 0))


def test_weights_of_another_format_are_refused(tmp_path):
    np.savez(tmp_path / "weights.npz", format_version=99)
    with pytest.raises(ValueError, match="weights format 99"):
        Weights.load(tmp_path / "weights.npz")
