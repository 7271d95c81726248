"""`index`, `search` and `classify`, held to plain products of the Python methods' vectors."""

import csv
import json
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.learning import false_captions
from benchmarks.scale import search as search_benchmark
from benchmarks.support.shard_sets import Sample, write_shards
from pretrain import PretrainingModel, Siglip
from pretrain.cli import main
from pretrain.common.errors import InputError
from pretrain.common.files import locked
from pretrain.corpora.records import Record
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.results import record_evaluation
from pretrain.inference.index import KEY, Index, IndexManifest
from pretrain.inference.indexing import _listing_hash, embed_in_parts
from pretrain.inference.search import ImageVectors
from pretrain.model.config import ModelConfig
from pretrain.regions.siglip import DualEncoder
from pretrain.shards.reader import Shards
from tests.dual_encoders import TEXTS, blotches, own_outputs, write_dual_encoder
from tests.support import MICRO_MODEL, run_on_ranks

NAMES = [f"p{number}.png" for number in range(7)]


@pytest.fixture(scope="module", autouse=True)
def in_fp32():
    """So that an image's vector does not depend on its batch, even by rounding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrain.regions.siglip.has_bf16", lambda device: False)
        yield


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizer, in_fp32):
    folder = tmp_path_factory.mktemp("search")
    weights, images, shards = write_dual_encoder(folder / "weights"), folder / "images", folder / "shards"
    images.mkdir()
    for number, name in enumerate(NAMES):
        blotches(number).save(images / name)
    rows = "".join(f"{name},{TEXTS[number % 4]}\n" for number, name in enumerate(NAMES))
    (folder / "captions.csv").write_text(f"image,caption\n{rows}")
    flags = ["--images", images, "--captions", folder / "captions.csv", "--extractor=siglip", "--workers=1"]
    assert main(list(map(str, ["shard", *flags, "--weights", weights, "--out", shards]))) == 0

    torch.manual_seed(0)
    config = ModelConfig(**MICRO_MODEL | {"init_scale": "fan_in", "dropout": 0.2})
    model = PretrainingModel(config, tokenizer, Shards([shards]).extractor, vectors=True)
    model.save_pretrained(folder / "untrained")
    for side in (model.vector_head.images, model.vector_head.texts):
        torch.nn.init.normal_(side.linear.weight, std=10)
    model.save_pretrained(folder / "trained")
    models = {
        "siglip": (["siglip", "--weights", weights], Siglip.from_pretrained(weights)),
        "trained": ([folder / "trained"], PretrainingModel.from_pretrained(folder / "trained")),
    }
    for kind, (arguments, _) in models.items():
        assert (
            main(list(map(str, ["index", *arguments, "--shards", shards, "--out", folder / f"{kind}-index"])))
            == 0
        )
    return SimpleNamespace(folder=folder, weights=weights, images=images, shards=shards, models=models)


@pytest.fixture
def kind():
    return "siglip"


@pytest.fixture
def model(corpus, kind):
    return corpus.models[kind][1]


@pytest.fixture
def index(corpus, kind):
    return corpus.folder / f"{kind}-index"


@pytest.fixture
def command(vil_pretrain, corpus, kind):
    return lambda name, *flags: vil_pretrain(name, *corpus.models[kind][0], *flags)


@pytest.fixture
def run(command):
    def run(*arguments):
        done = command(*arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def images(corpus, tmp_path):
    return shutil.copytree(corpus.images, tmp_path / "private-folder")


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


both_models = pytest.mark.parametrize("kind", ["siglip", "trained"])


def test_a_model_starts_at_the_encoders_vectors(corpus):
    paths = [corpus.images / name for name in NAMES]
    own = own_outputs(corpus.weights, list(map(Image.open, paths)), TEXTS)
    for model in (corpus.models["siglip"][1], PretrainingModel.from_pretrained(corpus.folder / "untrained")):
        np.testing.assert_allclose(model.embed_images(paths), own.image_embeds, atol=3e-3)
        np.testing.assert_allclose(model.embed_texts(iter(TEXTS)), own.text_embeds, atol=3e-3)
        np.testing.assert_allclose(model.embed_texts(TEXTS[1]), own.text_embeds[1], atol=3e-3)
        mixed = model.embed_images(
            [paths[2], Shards([corpus.shards]).regions(0), Image.open(paths[1]), paths[2]]
        )
        np.testing.assert_allclose(mixed[[0, 2, 3]], own.image_embeds[[2, 1, 2]], atol=3e-3)
        assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, 32)
    assert np.abs(corpus.models["trained"][1].embed_texts(TEXTS) - own.text_embeds.numpy()).max() > 0.1
    with pytest.raises(TypeError, match="text at index 1 must be a string"):
        model.embed_texts(["a cat", float("nan")])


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


@pytest.fixture
def in_run(corpus, tmp_path, monkeypatch):
    """The trained model, which commands now take from a run's folder."""
    folder = shutil.copytree(corpus.folder / "trained", tmp_path / "run/model")
    for name in ("config.yaml", "metrics.jsonl"):
        (folder.parent / name).touch()
    monkeypatch.setitem(corpus.models, "trained", ([folder], corpus.models["trained"][1]))
    return folder


def record_reranking(model, recall, shards="val", **figures):
    recalls = {"image_retrieval": {"r1": recall}, "vectors_image_retrieval": {"r1": 0.5}}
    record_evaluation(model, {"shards": shards}, {"retrieval_pool": {"reranked": 5}, **recalls, **figures})


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_needs_a_gain_on_new_images(run, command, corpus, in_run):
    flags = ["search", "a cat", "--shards", corpus.shards, "--rerank"]
    command(*flags, 5).refused("no evaluation")
    for seen in ("images_seen_in_training", "images_seen_at_least"):
        record_reranking(in_run, 0.9, seen, **{seen: 3})
    command(*flags, 5).refused("no evaluation")
    record_reranking(in_run, 0.6)
    assert len(run(*flags, 5)) == 7
    command(*flags, 6).refused("no evaluation")
    record_reranking(in_run, 0.5, "other")
    command(*flags, 5).refused("50.0%", "--shards other")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_reads_what_evaluate_has_found(run, command, corpus, in_run):
    flags = ["--shards", corpus.shards, "--rerank", 1]  # which changes no order
    recall = run("evaluate", *flags)["vectors_image_retrieval"]["r1"]
    command("search", "a cat", *flags).refused(f"its vectors alone {recall:.1%}")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_refuses_another_image_of_the_same_name(run, command, index, images, in_run):
    record_reranking(in_run, 0.6)
    flags = ["search", "a cat", "--index", index, "--images", images, "--rerank", 5]
    assert len(run(*flags)) == 7
    blotches(20).save(images / "p3.png")
    command(*flags).refused(images, "p3.png is another image")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_adds_the_heads_logit_for_the_best_alone(run, command, corpus, model, index, in_run):
    record_reranking(in_run, 0.6)
    paths = [corpus.images / name for name in NAMES]
    for text in TEXTS:
        cosines, matches = image_vectors(model, corpus) @ model.embed_texts(text), model.match(paths, text)
        scores = dict(
            zip(NAMES, model.logit_scale * cosines + torch.tensor(matches).logit().numpy(), strict=True)
        )
        expected = sorted(ranking(cosines)[:5], key=scores.get, reverse=True) + ranking(cosines)[5:]
        hits = run("search", text, "--index", index, "--shards", corpus.shards, "--rerank", 5)
        assert [hit["image"] for hit in hits] == expected
        assert hits[0]["match"] == pytest.approx(matches[NAMES.index(expected[0])], abs=1e-3)
    command("search", "a cat", "--index", index, "--rerank", 5).refused("--shards or --images")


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


def test_a_second_run_embeds_only_what_is_new_or_changed(
    run, corpus, model, images, extracted, tmp_path, monkeypatch
):
    def update(*source):
        extracted.clear()
        summary = run("index", *source, "--out", tmp_path / "index")
        return {name: count for name, count in summary.items() if count}, sum(extracted)

    assert update("--images", images) == ({"images": 7, "added": 7}, 7)
    assert update("--shards", corpus.shards) == ({"images": 7, "unchanged": 7}, 0)
    os.utime(images / "p0.png", (0, 0))
    blotches(20).save(images / "p3.png")
    blotches(21).save(images / "new é.png")
    assert update("--images", images) == ({"images": 8, "added": 1, "changed": 1, "unchanged": 6}, 2)
    assert_holds(tmp_path / "index", model, images)
    with monkeypatch.context() as patch:
        patch.setattr("pretrain.sharding.sources.Item.content", lambda item: pytest.fail("a file was read"))
        assert update("--images", images) == ({"images": 8, "unchanged": 8}, 0)

    (images / "p1.png").unlink()
    (images / "broken.jpg").write_bytes(b"no image")
    counts = {"images": 7, "unchanged": 7, "unreadable_images": 1, "no_longer_found": 1}
    assert update("--images", images) == (counts, 0)
    (other := tmp_path / "other").mkdir()
    blotches(22).save(other / "p2.png")
    before = rows_of(tmp_path / "index")
    assert update("--images", other) == ({"images": 8, "added": 1}, 1)
    np.testing.assert_equal(rows_of(tmp_path / "index")[:8], before)
    for file in (tmp_path / "index").iterdir():
        assert (
            b"private-folder" not in file.read_bytes()
            and os.fsencode(corpus.folder.name + "/") not in file.read_bytes()
        )


def test_a_file_that_is_gone_is_found_no_more_until_it_comes_back(
    run, images, extracted, tmp_path, monkeypatch
):
    def found():
        run("index", "--images", images, "--out", tmp_path / "index")
        flags = ["--index", tmp_path / "index"]
        run("classify", *flags, "--labels", "cat", "dog", "--out", tmp_path / "labels.csv")
        names = sorted(hit["image"] for hit in run("search", "a cat", *flags))
        assert names == sorted(row["image"] for row in read_csv(tmp_path / "labels.csv"))
        return names

    monkeypatch.setattr("pretrain.inference.search._ROWS_AT_ONCE", 2)
    assert found() == NAMES
    for name in NAMES[1:4]:
        (images / name).rename(tmp_path / name)
    (images / "p4.png").rename(images / "renamed.png")
    assert found() == ["p0.png", "p5.png", "p6.png", "renamed.png"]
    extracted.clear()
    (tmp_path / "p1.png").rename(images / "p1.png")
    blotches(20).save(images / "p2.png")
    assert found() == ["p0.png", "p1.png", "p2.png", "p5.png", "p6.png", "renamed.png"]
    assert sum(extracted) == 1


def test_a_file_that_is_edited_during_a_run_is_embedded_again(run, model, images, tmp_path, monkeypatch):
    flags, embed = ["--images", images, "--out", tmp_path / "index"], Siglip.vectors_of_regions
    with monkeypatch.context() as patch:
        patch.setattr(
            Siglip, "vectors_of_regions", lambda *given: blotches(20).save(images / "p3.png") or embed(*given)
        )
        run("index", *flags)
    assert run("index", *flags)["changed"] == 1
    assert_holds(tmp_path / "index", model, images)


def test_ranks_that_see_equally_many_other_images_are_refused(corpus, model, tmp_path):
    shards = Shards([corpus.shards])
    samples = [Sample(Record(f"q{number}"), shards.regions(number), []) for number in range(7)]
    write_shards(tmp_path / "other", samples, corpus="other", extractor=shards.extractor, skipped={})
    of_other_rank = _listing_hash(Shards([tmp_path / "other"]))
    ranks = SimpleNamespace(count=2, gather=lambda own: [own, of_other_rank])
    assert of_other_rank != _listing_hash(shards) == _listing_hash(Shards([corpus.shards]))
    with pytest.raises(InputError, match="the ranks find different images"):
        next(embed_in_parts(model, shards, np.arange(7), ranks, 1))


def test_the_paths_and_tokens_of_older_shards_are_not_stored(run, corpus, tmp_path):
    shards = Shards([corpus.shards])
    names = ["/home/me/cam1/1.jpg", "/home/me/cam2/1.jpg", "https://me:secret@example.org/a.jpg?key=secret"]
    samples = [Sample(Record(name), shards.regions(number), []) for number, name in enumerate(names)]
    write_shards(tmp_path / "old", samples, corpus="old", extractor=shards.extractor, skipped={})
    run("index", "--shards", tmp_path / "old", "--out", tmp_path / "index")
    stored = [name.partition("#")[0] for name, _ in rows_of(tmp_path / "index")]
    assert stored == ["cam1/1.jpg", "cam2/1.jpg", "https://example.org/a.jpg"]


def test_a_killed_run_loses_only_its_last_part(run, command, corpus, model, extracted, tmp_path, monkeypatch):
    flags, commit = ["--images", corpus.images, "--out", tmp_path / "index"], Index.commit

    def die_before_the_second_part_counts(index):
        if index.image_count > 3:
            raise KeyboardInterrupt
        commit(index)

    monkeypatch.setattr("pretrain.inference.indexing.IMAGES_PER_SLOW_PART", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Index, "commit", die_before_the_second_part_counts)
        assert command("index", *flags).status == 130
    vectors = tmp_path / "index/vectors.npy"
    os.truncate(vectors, vectors.stat().st_size - 70)
    command("search", "a cat", "--index", tmp_path / "index").refused(tmp_path / "index", "3 of its 7 images")
    extracted.clear()
    assert run("index", *flags)["added"] == sum(extracted) == 4
    assert_holds(tmp_path / "index", model, corpus.images)


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_write_ends_in_the_same_index(run, corpus, index, tmp_path, monkeypatch):
    def die_at(write, flags):
        writes, fsync = count(), os.fsync
        os.fsync = lambda file: signal.raise_signal(signal.SIGKILL) if next(writes) == write else fsync(file)
        torch.set_num_threads(1)  # the parent's threads are not in a fork
        os._exit(main(["index", "siglip", *map(str, flags)]))

    monkeypatch.setattr("pretrain.inference.indexing.IMAGES_PER_PART", 4)
    kept = []
    for write in count():
        flags = ["--shards", corpus.shards, "--out", folder := tmp_path / str(write)]
        child = multiprocessing.get_context("fork").Process(target=die_at, args=(write, flags))
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        kept.append(run("index", *flags)["unchanged"])
        for name in ("vectors.npy", "images.jsonl", "keys.npy", "manifest.json"):
            assert (folder / name).read_bytes() == (index / name).read_bytes()
    assert child.exitcode == 0 and kept == sorted(kept) and set(kept) == {0, 4, 7}


@both_models
def test_the_vectors_of_another_encoder_are_refused_whatever_the_flag(command, corpus, tmp_path):
    shards = Shards([corpus.shards])
    other = replace(shards.extractor, identity="another")
    samples = [Sample(Record("a"), shards.regions(0), [])]
    write_shards(tmp_path / "other", samples, corpus="other", extractor=other, skipped={})
    flags = ["--shards", tmp_path / "other", "--allow_other_extractor"]
    command("index", *flags, "--out", tmp_path / "index").refused(tmp_path / "other", "compare only")
    command("search", "a cat", *flags).refused(tmp_path / "other", "compare only")


@pytest.mark.parametrize("name", ["vectors.npy", "images.jsonl", "keys.npy", "manifest.json"])
def test_an_index_that_is_cut_short_is_refused(name, command, corpus, index, tmp_path):
    file = shutil.copytree(index, tmp_path / "index") / name
    for size in (file.stat().st_size - 2, 20, 0):
        os.truncate(file, size)
        command("search", "a cat", "--index", file.parent).refused(file)
    command("index", "--shards", corpus.shards, "--out", file.parent).refused(file)


def test_what_is_no_index_of_this_model_is_refused(vil_pretrain, command, corpus, index, shards, tmp_path):
    other = write_dual_encoder(tmp_path / "other", seed=1)
    for model in ([corpus.folder / "untrained"], ["siglip", "--weights", other]):
        vil_pretrain("search", *model, "a cat", "--index", index).refused(index, "another model")
        vil_pretrain("index", *model, "--images", corpus.images, "--out", index).refused(
            index, "another model"
        )
    trained_index = corpus.folder / "trained-index"
    vil_pretrain("search", corpus.folder / "untrained", "a cat", "--index", trained_index).refused(
        "another model"
    )
    assert vil_pretrain("search", "siglip", "a cat", "--index", index).status == 0
    command("search", "a cat", "--index", corpus.shards).refused("no index here")
    command("index", "--images", corpus.images, "--out", other).refused("is not empty")
    command("index", "--shards", *shards.folders, "--out", tmp_path / "new").refused("--extractor siglip")
    with locked(index):
        command("index", "--shards", corpus.shards, "--out", index).refused("another job")
    assert not (tmp_path / "new").exists()


def test_a_model_without_vectors_is_refused(vil_pretrain, album, tmp_path):
    model, source = album.folder / "model", ["--shards", album.shards]
    vil_pretrain("index", model, *source, "--out", tmp_path / "index").refused("has no vectors", "siglip")
    vil_pretrain("search", model, "--like", album.photos / "p0.png", *source).refused("has no vectors")
    with pytest.raises(InputError, match="has no vectors"):
        album.model.embed_texts("a cat")
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("kind", ["trained"])
def test_match_adds_the_similarity_and_encodes_only_new_texts(run, corpus, model, tmp_path, monkeypatch):
    table, encoded, encode = tmp_path / "pairs.csv", [], DualEncoder.encode_texts
    table.write_text((corpus.folder / "captions.csv").read_text() + "p2.png,a new text\nmissing.png,a cat\n")
    monkeypatch.setattr(
        DualEncoder, "encode_texts", lambda self, texts: encoded.extend(texts) or encode(self, texts)
    )
    run("match", "--captions", table, "--shards", corpus.shards, "--out", tmp_path / "scores.csv")
    *rows, missing = read_csv(tmp_path / "scores.csv")
    assert encoded == ["a new text"] and missing == {
        "image": "missing.png",
        "caption": "a cat",
        "match": "",
        "similarity": "",
    }
    for row in rows:
        path, text = corpus.images / row["image"], row["caption"]
        assert float(row["similarity"]) == pytest.approx(
            model.embed_images(path) @ model.embed_texts(text), abs=2e-3
        )
        assert float(row["match"]) == pytest.approx(model.match(path, text), abs=1e-3)


@pytest.mark.slow
def test_two_ranks_write_the_same_index(corpus, tmp_path):
    arguments = ["pretrain", "index", corpus.folder / "trained", "--shards", corpus.shards, "--json"]
    done = run_on_ranks(2, "--module", *arguments, "--out", tmp_path / "index")
    assert done.out.count('"added": 7') == 1
    for ours, alone in zip(
        rows_of(tmp_path / "index"), rows_of(corpus.folder / "trained-index"), strict=True
    ):
        assert ours[0] == alone[0] and np.allclose(ours[1], alone[1], atol=1e-3)


def test_the_benchmarks_run(corpus, tmp_path):
    figures = false_captions.measure(corpus.shards, corpus.shards, tmp_path)
    assert figures["true_pairs_kept"] == pytest.approx(6 / 7, abs=1e-3)
    assert (
        search_benchmark.measure(tmp_path / "index", corpus.models["siglip"][1], 3000, rounds=1)["images"]
        == 3000
    )
