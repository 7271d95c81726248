import pytest

from pretrain.corpora.records import image_id


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (391895, "391895"),
        ("COCO_val2014_000000391895.jpg", "391895"),
        ("val2014/COCO_val2014_000000391895", "391895"),
        ("val2017\\000000391895.JPG", "391895"),
        ("front/012345678905.jpg", "front/012345678905"),
        ("7.0", "7"),
        ("007.png", "007"),
        ("img.1", "img.1"),
        ("trip/img.1.jpeg", "trip/img.1"),
    ],
)
def test_image_ids(name, expected):
    assert image_id(name) == expected
