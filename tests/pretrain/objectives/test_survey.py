import json

import numpy as np
import pytest

from pretrain.objectives import survey
from tests.support import make_shards, scene_captions

CAPTIONS = [["a red star", "a large blue circle above a small square"], ["?", "the star"], []]


def test_inspect_gives_the_figures_of_a_small_corpus_exactly(vil_pretrain, tmp_path):
    shards = make_shards(tmp_path, CAPTIONS)
    result = json.loads(vil_pretrain("inspect", shards, "--max_tokens", 5, "--json").out)
    assert result["words_per_caption"] == {"mean": 3.5, "min": 1, "median": 2, "p95": 8, "max": 8}
    assert result["tokens_per_caption"] == {"mean": 5.5, "min": 3, "median": 4, "p95": 10, "max": 10}
    assert (result["cut_caption_share"], result["empty_graph_share"]) == (0.25, 0.25)
    assert result["nodes_per_caption"] == {"objects": 1.0, "attributes": 1.0, "relationships": 0.25}
    counts = [len(shards.regions(image).boxes) for image in range(3)]
    assert [result["regions_per_image"][name] for name in ("min", "median", "max")] == sorted(counts)
    assert sorted(example["caption"] for example in result["examples"]) == sorted(CAPTIONS[0] + CAPTIONS[1])


def test_examples_hide_nothing_but_their_targets(shards, tokenizer):
    examples = survey.masked_examples(survey.sample_graphs(shards), tokenizer, 36)
    hidden = 0
    for example in examples:
        targets = " ".join(text for target in example["targets"] for text in target.values()).split()
        for word, seen in zip(example["caption"].split(), example["masked"].split(), strict=True):
            assert seen == word or (seen[0] == "[" and word in targets)
            hidden += seen == "[MASK]"
    assert hidden > len(examples)
    kinds = {kind for example in examples for target in example["targets"] for kind in target}
    assert kinds == {"object", "attribute", "relationship", "token"}


def test_a_sample_comes_from_all_over_a_large_corpus():
    sample = survey._sample(10**7, 1000)
    assert len(set(sample)) == 1000 and np.histogram(sample, 10, (0, 10**7))[0].min() > 30


def test_the_plain_form_prints_masked_captions(vil_pretrain, shards):
    out = vil_pretrain("inspect", shards).out
    assert out.count("\nmasked ") == 5 and "[MASK]" in out and "cut caption share" in out


def test_shards_without_captions_have_only_region_figures(vil_pretrain, tmp_path):
    result = json.loads(vil_pretrain("inspect", make_shards(tmp_path, [[]]), "--json").out)
    assert result["regions_per_image"]["min"] > 0 and "words_per_caption" not in result


@pytest.mark.parametrize("named", [False, True])
def test_only_a_tokenizer_that_was_asked_for_must_load(vil_pretrain, tmp_path, monkeypatch, named):
    shards = make_shards(tmp_path, scene_captions(2))
    if named:
        vil_pretrain("inspect", shards, "--tokenizer", tmp_path).refused(tmp_path)
    else:
        monkeypatch.setattr("pretrain.commands.inspect.DEFAULT_TOKENIZER", str(tmp_path))
        done = vil_pretrain("inspect", shards)
        assert "words per caption" in done.out and "tokens" not in done.out and "--tokenizer" in done.err
