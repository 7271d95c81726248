import pytest

from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.shards.resolver import ImageLookup, ImageResolver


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
