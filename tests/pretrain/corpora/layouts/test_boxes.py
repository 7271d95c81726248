import json

import pytest
from PIL import ExifTags, Image, ImageOps

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import GivenBoxes, ignores_exif, read_boxes, upright_boxes

STORED, PATCH = (80, 40), (8, 4, 24, 16)


def shares(box, size):
    return tuple(value / side for value, side in zip(box, size * 2, strict=True))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_follow_the_turn_that_pillow_makes(orientation):
    (image := Image.new("L", STORED)).paste(255, PATCH)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(image)
    expected = shares(upright.getbbox(), upright.size)
    evidence = None if orientation > 4 else True  # a quarter turn shows in the size, also of a larger copy
    [box] = upright_boxes([shares(PATCH, STORED)], (160, 80), upright.size, orientation, "a.jpg", evidence)
    assert box == pytest.approx(expected)
    assert upright_boxes([expected], upright.size, upright.size, orientation, "a.jpg", False) == [expected]


@pytest.mark.parametrize(
    ("drawn", "size", "orientation"), [(STORED, STORED, 3), ((50, 50), (50, 50), 6), (STORED, (20, 40), 1)]
)
def test_boxes_of_an_unknown_turn_are_refused(drawn, size, orientation):
    with pytest.raises(InputError, match=r"a\.jpg: .*EXIF"):
        upright_boxes([(0, 0, 1, 1)], drawn, size, orientation, "a.jpg")


def test_quarter_turns_show_what_the_whole_file_does():
    ignored, obeyed, silent = (STORED, (40, 80), 6), ((40, 80), (40, 80), 8), (STORED, STORED, 3)
    files = [[ignored, silent], [obeyed], [silent], [ignored, obeyed]]
    assert list(map(ignores_exif, files)) == [True, False, None, None]


def test_detections_without_a_size_turn_if_they_fit_only_the_stored_pixels():
    assert GivenBoxes(0, 0, [(40, 0, 80, 10)]).shares_of((40, 80), "a.jpg", 6) == [(0.75, 0.5, 1, 1)]
    with pytest.raises(InputError, match="EXIF"):
        GivenBoxes(0, 0, [(0, 0, 10, 10)]).shares_of((40, 80), "a.jpg", 6)


def test_a_rotated_box_becomes_the_box_around_it(tmp_path):
    marks = [{"attributes": {"rotation": 270.0}}, {"rotation": 30}, {"attributes": ["red"]}]
    boxes = [{"image_id": 1, "bbox": [10, 45, 80, 10]} | mark for mark in marks]
    content = {"images": [{"id": 1, "width": 100, "height": 100}], "annotations": boxes}
    (path := tmp_path / "instances.json").write_text(json.dumps(content))
    [(_, given)] = read_boxes(path, "utf-8")
    rounded = [[round(100 * value) for value in box] for box in given.corners]
    assert rounded == [[45, 10, 55, 90], [13, 26, 87, 74], [10, 45, 90, 55]]
