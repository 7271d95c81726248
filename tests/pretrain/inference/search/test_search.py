"""`search` and `classify`, held to plain products of the Python methods' vectors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.learning import false_captions
from benchmarks.scale import search as search_benchmark
from pretrain.engine.ranks import Ranks
from pretrain.inference.index import KEY, Index, IndexManifest
from pretrain.inference.search import ImageVectors
from tests.pretrain.inference.search.helpers import (
    NAMES,
    assert_holds,
    both_models,
    image_vectors,
    ranking,
    read_csv,
)


@both_models
def test_search_ranks_by_the_vectors_from_any_source(run, corpus, model, index, kind):
    assert_holds(index, model, corpus.images)
    expected = image_vectors(model, corpus) @ model.embed_texts("a red star")
    for source in (["--index", index], ["--shards", corpus.shards], ["--images", corpus.images]):
        hits = run("search", *source, "--top", 4, "--batch_size", 3, "a red star")
        assert [hit["image"] for hit in hits] == ranking(expected)[:4]
        np.testing.assert_allclose(
            [hit["similarity"] for hit in hits], np.sort(expected)[::-1][:4], atol=2e-3
        )
        assert ("match" in hits[0]) == (kind == "trained" and "--index" not in source)
    threshold = f"--min_similarity={np.sort(expected)[-3:-1].mean()}"
    assert [hit["image"] for hit in run("search", "a red star", "--index", index, threshold)] == ranking(
        expected
    )[:2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.txt", "\ufeffa cat, asleep\r\n\r\n =two stars \r\n"),
        ("s.CSV", "n;Sentence\n1;a cat, asleep\n2;\n3;=two stars\n"),
    ],
)
def test_a_file_of_sentences(name, content, run, command, index, tmp_path):
    (tmp_path / name).write_text(content, newline="")
    flags = ["--index", index, "--top", 2]
    singly = [
        (text, hit["image"])
        for text in ("a cat, asleep", "=two stars")
        for hit in run("search", text, *flags)
    ]
    assert [
        (hit["sentence"], hit["image"]) for hit in run("search", "--sentences", tmp_path / name, *flags)
    ] == singly
    assert (
        command("search", "--sentences", tmp_path / name, *flags, "--out", tmp_path / "hits.csv").status == 0
    )
    assert [(row["sentence"], row["image"]) for row in read_csv(tmp_path / "hits.csv")][3] == (
        "'=two stars",
        singly[3][1],
    )


@both_models
def test_like_finds_the_original_of_a_near_copy(command, corpus, index, tmp_path):
    Image.open(corpus.images / "p4.png").resize((90, 60)).save(tmp_path / "copy.jpg", quality=70)
    flags = ["--index", index, "--images", corpus.images, "--picture", tmp_path / "best.png"]
    similarity, name = command("search", "--like", tmp_path / "copy.jpg", *flags).out.splitlines()[0].split()
    assert name == "p4.png" and float(similarity) > 0.99
    middle = Image.open(corpus.images / name).resize((256, 171)).getpixel((128, 85))
    assert Image.open(tmp_path / "best.png").getpixel((8 + 128, 36 + 128)) == pytest.approx(middle, abs=8)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 50), st.integers(1, 9))
def test_the_best_are_those_of_a_full_stable_sort(tmp_path_factory, choices, top, rows_at_once):
    vectors = (np.eye(6, dtype=np.float16) - np.eye(6, k=1, dtype=np.float16) / 2)[choices]
    index = Index(tmp_path_factory.mktemp("index"), IndexManifest(1, "", 6, None))
    index.append([f"line\n{row}" for row in range(len(choices))], np.zeros(len(choices), KEY), vectors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrain.inference.search._ROWS_AT_ONCE", rows_at_once)
        found = ImageVectors(None, index, Ranks(0, 1, torch.device("cpu")), 1).nearest(torch.eye(6), top)
    for column, hits in zip(vectors.T, found, strict=True):
        assert [hit.name for hit in hits] == [
            f"line\n{row}" for row in np.argsort(-column, kind="stable")[:top]
        ]


@both_models
def test_classify_takes_the_softmax_over_the_labels(run, corpus, model, index, images, tmp_path):
    labels = ["red_star", "circle", "green triangles"]
    prompts = model.embed_texts([f"a photo of {label.replace('_', ' ')}" for label in labels])
    shares = torch.tensor(model.logit_scale * image_vectors(model, corpus) @ prompts.T).softmax(1)
    expected = {
        name: (labels[own.argmax()], pytest.approx(own.max().item(), abs=0.02))
        for name, own in zip(NAMES, shares, strict=True)
    }
    (images / "broken.jpg").write_bytes(b"no image")
    for flags in (
        ["--index", index, "--labels", *labels],
        ["--images", images, "--labels", *labels],
    ):
        summary = run("classify", *flags, "--out", tmp_path / "labels.csv")
        rows = read_csv(tmp_path / "labels.csv")
        assert {row["image"]: (row["label"], float(row["probability"])) for row in rows} == expected
        counts = {label: sum(row["label"] == label for row in rows) for label in labels}
        assert summary == {"images": 7, "unreadable_images": int(images in flags), "labels": counts}


def test_bad_labels_and_queries_are_refused(command, corpus, index, tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    for flags, message in [
        (["--labels", "cat"], "at least two"),
        (["--labels", "cat,dog"], "with spaces"),
        (["--labels", "cat", "dog", " Cat"], "'Cat' is given twice"),
        (["--labels", "cat", "cat!"], "read the same"),
        (["--labels", "cat", " "], "is empty"),
        (["--labels", "cat", "dog", "--template", "a photo"], "{}"),
        (["--labels", "cat", "dog", "--images", corpus.images], "one of"),
    ]:
        command("classify", *flags, "--index", index, "--out", tmp_path / "out.csv").refused(message)
    for flags, message in [
        (["--like", tmp_path / "empty.txt"], "not an image"),
        (["--sentences", tmp_path / "empty.txt"], "holds no text"),
        (["--sentences", tmp_path / "empty.txt", "--like", corpus.images / "p0.png"], "one of"),
        ([" "], "is empty"),
        (["a cat", "--rerank", 3, "--shards", corpus.shards], "no matching head"),
        (["a cat", "--picture", tmp_path / "best.png"], "--images"),
    ]:
        command("search", *flags, "--index", index).refused(message)
    assert not (tmp_path / "out.csv").exists()


def test_the_benchmarks_run(corpus, tmp_path):
    figures = false_captions.measure(corpus.shards, corpus.shards, tmp_path)
    assert figures["true_pairs_kept"] == pytest.approx(6 / 7, abs=1e-3)
    assert (
        search_benchmark.measure(tmp_path / "index", corpus.models["siglip"][1], 3000, rounds=1)["images"]
        == 3000
    )
