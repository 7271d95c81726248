from itertools import combinations, product

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.corpora.names import ends_alike, path_endings
from pretrain.corpora.records import Record
from pretrain.shards.lookup import ImageLookup
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver
from tests.support import make_shards


def coco(own_id, coco_id):
    return Record(str(own_id), f"COCO_val2014_{coco_id:012d}.jpg", coco_id=coco_id)


@pytest.mark.parametrize(
    "stored", [Record("391895"), coco(391895, 391895), Record("7", "7.jpg", coco_id=391895)]
)
@pytest.mark.parametrize("name", [391895, "391895", "COCO_val2014_000000391895.jpg"])
def test_a_coco_image_is_found_however_it_was_stored(stored, name):
    assert ImageLookup([Record("5", "dog.jpg"), stored]).find_all([name]) == [1]


def test_a_renumbered_subset_is_read_in_one_way_throughout():
    lookup = ImageLookup([coco(1, 42), coco(2, 1)])
    assert lookup.find_all([42, 1]) == lookup.find_all([1, 2]) == [0, 1]
    with pytest.raises(InputError, match="image 1 is ambiguous"):
        lookup.find_all([1])
    with pytest.raises(InputError, match=r"q\.json, against subset: 1 of its images are missing"):
        ImageResolver(lookup.records, "subset").find([42, 2], "q.json")


def test_ids_are_scoped_to_their_corpus():
    lookup = ImageLookup([Record("5", "dog.jpg"), Record("5", "cat.jpg"), coco(9, 9), coco(9, 9)])
    assert lookup.find_all(["cat.jpg", "dog.png", 9]) == [1, 0, 2]
    with pytest.raises(InputError, match=r"dog\.jpg.* or .*cat\.jpg"):
        lookup.find_all([5])


PARTS = st.sampled_from(["a", "A", "b", "é", "e\u0301", "7", "7.0", "x.y", "..", ".", "", "C:"])
PATHS = st.builds(
    lambda root, parts, slash, stem, suffix: root + slash.join([*parts, stem]) + suffix,
    st.sampled_from(["", "", "/", "./", "../", "file:///", "d:\\"]),
    st.lists(PARTS, max_size=3),
    st.sampled_from("/\\"),
    st.sampled_from(["a", "É", "7", "7.0", "x.y"]),
    st.sampled_from(["", ".jpg", ".PNG"]),
)


@given(st.lists(PATHS, min_size=2, max_size=12))
def test_the_hashes_of_paths_follow_the_rule_for_names(paths):
    endings = path_endings(paths)
    wholes = endings.hashes[endings.is_whole]
    for one, other in combinations(range(len(paths)), 2):
        is_found = any(
            wholes[a] in endings.hashes[endings.rows == b] for a, b in ((one, other), (other, one))
        )
        assert is_found == ends_alike(paths[one], paths[other])


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (Record("a", "a.jpg", digest=1), Record("b", "b.png", digest=1), True),
        (Record("7", "7.jpg", coco_id=42), Record("x", "000000000042.jpg"), True),
        (Record("a", "trip/Dog.jpg", digest=1), Record("b", "dog.png", digest=2), True),
        (Record("a", "1000092795.jpg", digest=1), Record("1000092795", digest=2), True),
        (Record("a", "train/dog.jpg", digest=1), Record("b", "val/dog.jpg", digest=2), False),
        (Record("a", "00000/000000042.jpg", digest=1), Record("a", "00000/000000042.jpg", digest=2), False),
        (Record("42", "42.jpg", digest=1), Record("42", "42.jpg", coco_id=42, digest=2), False),
    ],
)
def test_images_are_the_same_by_bytes_coco_id_or_a_name_that_is_no_running_number(
    tmp_path, one, other, expected
):
    assert len(ImageResolver([one]).copies_of([0], ImageResolver([other]))) == expected
    for name, record in (("one", one), ("other", other)):
        make_shards(tmp_path / name, [[]], records=[record], seed=len(name))
    both = ImageResolver(Shards([tmp_path / "one", tmp_path / "other"]))
    assert both.copies_of([1]).tolist() == ([0, 1] if expected else [1])
    assert both.originals([1, 0]).tolist() == [0 if expected else 1, 0]


def test_two_files_of_one_set_are_two_images_however_alike_their_names():
    resolver = ImageResolver([Record("a", "dog.jpg", digest=1), Record("b", "test/dog.jpg", digest=2)])
    assert resolver.copies_of([1]).tolist() == [1] and resolver.originals([0, 1]).tolist() == [0, 1]


@given(st.lists(st.tuples(st.integers(1, 12), st.none() | st.integers(0, 5)), min_size=1, max_size=15))
def test_copies_and_originals_are_the_connected_groups(images):
    resolver = ImageResolver([Record(str(n), "", [], id, digest=d) for n, (d, id) in enumerate(images)])
    graph = networkx.Graph(
        (one, other)
        for one, other in product(range(len(images)), repeat=2)
        if images[one][0] == images[other][0] or images[one][1] == images[other][1] is not None
    )
    groups = [sorted(networkx.node_connected_component(graph, image)) for image in range(len(images))]
    assert resolver.copies_of([0]).tolist() == groups[0]
    assert resolver.originals(range(len(images))).tolist() == [group[0] for group in groups]
