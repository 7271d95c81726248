import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgparse
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import ObjectivesConfig, Weights
from pretrain.objectives.masking import NO_TARGET, TOKEN, mask_regions, mask_text
from tests.support import shared

KINDS = ("objects", "attributes", "relationships")


@st.composite
def graphs(draw):
    """Far messier than the parser's: spans may be missing, overlap, nest, and cut words or spaces."""
    text = " ".join(draw(st.lists(st.sampled_from(["red", "circle", "zebra", "of", "é", "."]), max_size=14)))
    span = st.builds(
        lambda start, size: (start, min(start + size, len(text))),
        st.integers(0, len(text)),
        st.integers(0, 8),
    )
    spans = st.lists(span, max_size=2)
    objects = draw(st.lists(st.fixed_dictionaries({"spans": spans}), min_size=1, max_size=4))
    index = st.integers(0, len(objects) - 1)
    attribute = st.fixed_dictionaries({"object": index, "spans": spans})
    relationship = st.fixed_dictionaries({"subject": index, "object": index, "spans": spans})
    return {
        "text": text,
        "objects": objects,
        "attributes": draw(st.lists(attribute, max_size=3)),
        "relationships": draw(st.lists(relationship, max_size=3)),
    }


def mask(batch, tokenizer, first_position=0, config=None, max_tokens=36):
    tokens = tokenizer.encode([graph["text"] for graph in batch], max_tokens)
    positions = first_position + np.arange(len(batch))
    return tokens, mask_text(batch, tokens, positions, 0, config or ObjectivesConfig(), tokenizer)


def tokens_of(node, spans):
    """The plain way: every token that shares a character with the node."""
    return [
        place
        for place, (start, end) in enumerate(spans.tolist())
        if any(max(start, first) < min(end, last) for first, last in node["spans"])
    ]


@given(graphs(), st.sampled_from([6, 36]))
def test_what_stays_visible(tokenizer, graph, max_tokens):
    draws = 40
    config = ObjectivesConfig(token_rate=0.6)
    tokens, masked = mask([graph] * draws, tokenizer, config=config, max_tokens=max_tokens)
    spans, original = tokens.spans[: tokens.lengths[0]], tokens.ids[: tokens.lengths[0]]
    nodes = [(kind, node) for kind, key in enumerate(KINDS) for node in graph[key]]

    rows = (array.reshape(draws, -1) for array in (masked.ids, masked.objectives, masked.chosen))
    for ids, objectives, chosen in zip(*rows, strict=True):
        assert objectives[0] == objectives[-1] == NO_TARGET
        assert (ids == original)[objectives == NO_TARGET].all()
        in_chosen_nodes = set()
        for kind, node in (pair for pair, is_chosen in zip(nodes, chosen, strict=True) if is_chosen):
            own = tokens_of(node, spans)
            in_chosen_nodes.update(own)
            # A word that is both an attribute and a relationship counts as one of the two.
            assert own and set(objectives[own]) <= ({0} if kind == 0 else {1, 2})
            assert len(set(ids[own] == tokenizer.mask_id)) == 1
            for role in {"subject", "object"} & node.keys():
                assert (objectives[tokens_of(graph["objects"][node[role]], spans)] == NO_TARGET).all()
        assert in_chosen_nodes == set(np.flatnonzero((objectives != NO_TARGET) & (objectives != TOKEN)))


@given(st.lists(graphs(), min_size=1, max_size=4), st.integers(0, 10**9))
def test_masks_do_not_depend_on_batch_mates(tokenizer, batch, position):
    _, together = mask(batch, tokenizer, position)
    alone = [mask([graph], tokenizer, position + number)[1] for number, graph in enumerate(batch)]
    np.testing.assert_array_equal(together.ids, np.concatenate([masked.ids for masked in alone]))
    np.testing.assert_array_equal(
        together.objectives, np.concatenate([masked.objectives for masked in alone])
    )


@pytest.mark.slow
def test_each_kind_of_node_is_chosen_at_30_percent_over_real_captions():
    annotations = json.loads(shared("coco/captions_train.json").read_text())["annotations"][:10_000]
    batch = [graph.to_dict() for graph in sgparse.parse_many(entry["caption"] for entry in annotations)]
    _, masked = mask(batch, Tokenizer.of_checkpoint("google-bert/bert-base-uncased"))
    for kind in range(3):
        assert masked.chosen[masked.nodes.kinds == kind].mean() == pytest.approx(0.3, abs=0.02)


def test_a_node_is_masked_replaced_or_kept_as_a_whole_at_80_10_10(tokenizer):
    graph = {"text": "zebra", "objects": [{"spans": [(0, 5)]}], "attributes": [], "relationships": []}
    tokens, masked = mask([graph] * 20_000, tokenizer)
    ids = masked.ids.reshape(-1, 7)[masked.chosen, 1:-1]
    is_mask, is_kept = (ids == tokenizer.mask_id).all(1), (ids == tokens.ids[1:6]).all(1)
    replaced = ids[~is_mask & ~is_kept]
    assert (is_mask.mean(), is_kept.mean()) == pytest.approx((0.8, 0.1), abs=0.02)
    assert (replaced == tokens.ids[1:6]).mean() < 0.03
    assert replaced.min() > tokenizer.mask_id  # no special token


def test_without_node_objectives_15_percent_of_all_tokens_are_predicted(tokenizer):
    graph = sgparse.parse("a small red circle above a large blue star").to_dict()
    config = ObjectivesConfig(Weights(object=0, attribute=0, relationship=0))
    _, masked = mask([graph] * 3000, tokenizer, config=config)
    objectives = masked.objectives.reshape(3000, -1)[:, 1:-1]
    assert set(objectives.flat) == {NO_TARGET, TOKEN}
    assert (objectives == TOKEN).mean() == pytest.approx(0.15, abs=0.01)


def test_15_percent_of_regions_are_predicted_and_most_of_those_zeroed():
    chosen, zeroed = mask_regions(np.full(2000, 30), np.arange(2000), seed=0, rate=0.15)
    assert (chosen.mean(), zeroed[chosen].mean()) == pytest.approx((0.15, 0.9), abs=0.01)
    assert not zeroed[~chosen].any()
