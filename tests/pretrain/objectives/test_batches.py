import numpy as np
import pytest
import torch

from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.shards.reader import Shards
from tests.support import make_shards, scene_captions


def batches_of(shards, tokenizer, **objectives):
    return PretrainingBatches(shards, tokenizer, ModelConfig(), ObjectivesConfig(**objectives), seed=0)


def samples_of_targets(layout):
    occupied = layout.grid.occupied
    return layout.grid.cell_of_row[layout.output_rows[len(occupied) :]] // occupied.shape[1]


def test_a_negative_never_has_the_text_of_one_of_its_images_captions(tokenizer, tmp_path):
    captions = [["a red star", "a circle"], ["A red  star."], ["a circle", "a square"], ["a blue star"]]
    shards = make_shards(tmp_path, captions)
    images, shown, matches = batches_of(shards, tokenizer).pairs_at(np.arange(3000))

    def plain(text):
        return text.lower().rstrip(".").split()

    assert matches.mean() == pytest.approx(0.5, abs=0.03)
    for image, caption, match in zip(images, shown, matches, strict=True):
        assert (plain(shards.graph(caption)["text"]) in map(plain, captions[image])) == match


def test_pairs_stay_positive_where_no_caption_differs(tokenizer, tmp_path):
    shards = make_shards(tmp_path, [["a red star"]] * 3)
    assert batches_of(shards, tokenizer)[np.arange(30)].matches.all()


def test_a_negative_comes_from_its_images_own_corpus(tokenizer, tmp_path):
    for name, count in [("a", 3), ("b", 12)]:
        make_shards(tmp_path / name, scene_captions(count))
    shards = Shards([tmp_path / "a", tmp_path / "b"])
    images, shown, matches = batches_of(shards, tokenizer).pairs_at(np.arange(1000))
    assert [image < 3 for image in images] == [shards.images_of([caption])[0] < 3 for caption in shown]
    assert matches.mean() == pytest.approx(0.5, abs=0.05)


def test_negatives_look_masked_but_have_no_targets(shards, tokenizer):
    batch = batches_of(shards, tokenizer)[np.arange(2000)]
    for layout in (batch.text.layout, batch.regions.layout):
        assert batch.matches[samples_of_targets(layout)].all()
    for layout, hidden in [
        (batch.text.layout, batch.text.token_ids == tokenizer.mask_id),
        (batch.regions.layout, (batch.regions.features == 0).all(1)),
    ]:
        in_match = batch.matches.repeat_interleave(layout.grid.occupied.sum(1)).bool()
        assert abs(hidden[in_match].float().mean() - hidden[~in_match].float().mean()) < 0.03
    assert batch.counts.pop("contrastive") == 0 and min(batch.counts.values()) > 100


@pytest.mark.parametrize("class_scores", ["distribution", "none"])
def test_labels_are_what_stood_at_the_target_rows(tokenizer, tmp_path, class_scores):
    shards = make_shards(tmp_path, scene_captions(9), class_scores)
    batches, positions = batches_of(shards, tokenizer, region_rate=0.5), np.arange(40)
    batch = batches[positions]
    images, captions, _ = batches.pairs_at(positions)

    ids = tokenizer.encode([shards.graph(caption)["text"] for caption in captions], 36).ids
    assert batch.token_labels.tolist() == ids[batch.text.layout.output_rows[40:]].tolist()
    field = "features" if class_scores == "none" else "class_ids"
    rows = np.concatenate(
        [np.pad(getattr(shards.regions(image), field), ((1, 0), (0, 0))) for image in images]
    )
    labels = batch.region_values if class_scores == "none" else batch.region_classes
    np.testing.assert_array_equal(labels, rows[batch.regions.layout.output_rows[40:]])
    if class_scores == "distribution":
        torch.testing.assert_close(batch.region_values.sum(1), torch.ones(len(labels)))
