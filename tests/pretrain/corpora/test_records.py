import pytest

from pretrain.corpora.records import image_id, without_secrets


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


@pytest.mark.parametrize(
    "url",
    [
        "https://me:secret@127.0.0.1/a.jpg",
        "s3://me:s@cret@127.0.0.1/a.jpg?X-Amz-Signature=secret",
        "http://127.0.0.1/a.jpg;jsessionid=secret",
        "http://127.0.0.1/a.jpg#secret",
    ],
)
def test_a_url_loses_its_secrets_and_stays_distinct(url):
    public = without_secrets(url)
    assert "cret" not in public and "://127.0.0.1/a.jpg#sha256=" in public
    assert without_secrets(public) == public != without_secrets(f"{url}2")
    assert without_secrets("http://127.0.0.1/a@2x.jpg") == "http://127.0.0.1/a@2x.jpg"
