import numpy as np
import pytest
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.corpora.records import Record
from pretrain.detector.batches import DetectorBatches
from pretrain.detector.examples import read_splits
from pretrain.detector.spec import DetectorData
from tests.pretrain.regions.bottom_up.small import edit_json, uneven_scenes
from tests.support import make_shards, shared, write_json


@pytest.fixture
def scenes(tmp_path):
    return uneven_scenes(tmp_path / "scenes")


def splits_of(folder, hold_out=0, **settings):
    return read_splits(DetectorData(annotations=folder, images=folder, hold_out=hold_out, **settings))


def ids_of(examples):
    return sorted(int(example.file.stem) for example in examples)


def test_the_real_sample_with_the_published_names():
    folder = shared("formats/visual_genome")
    lists = {
        "class_names": folder / "vg_objects_1600.txt",
        "attribute_names": folder / "vg_attributes_400.txt",
    }
    training, _, names = splits_of(folder, **lists)
    assert ids_of(training) == [1, 2, 4, 5] and tuple(map(len, names)) == (1600, 400)
    first = min(training, key=lambda example: example.file.name)
    assert names.classes[first.classes[0]] == "clock"
    assert first.boxes[0] * (800, 600, 800, 600) == pytest.approx([421, 91, 500, 430])
    assert [names.attributes[number] for row, number in first.attributes if row == 0] == ["green", "tall"]


def test_untidy_objects(scenes, tmp_path):
    def thing(number, name, **fields):
        return {"object_id": number, "x": 0, "y": 0, "w": 112, "h": 56, "names": [name]} | fields

    objects = [
        thing(1, " Stop  Sign", merged_object_ids=[9]),
        thing(2, "stopsign", x=168, y=-56, h=112),
        thing(3, "stopsign", w=0),
        thing(4, "stopsign", x=300),
        thing(5, "", names=[]),
        thing(6, "unlisted"),
    ]
    described = [
        thing(9, "sign", attributes=["Red "]),
        thing(2, "sign"),
        thing(6, "other", attributes=["red"]),
    ]
    write_json(scenes / "objects.json", [{"id": 0, "objects": objects}, {"id": 1, "objects": []}])
    write_json(scenes / "attributes.json", [{"image_id": 0, "attributes": described}])
    (tmp_path / "classes.txt").write_text("cat\nstop sign,stopsign\n")
    [example], _, names = splits_of(scenes, class_names=tmp_path / "classes.txt")
    assert example.boxes.tolist() == [[0, 0, 0.5, 0.25], [0.75, 0, 1, 0.25]]
    assert (example.classes.tolist(), example.attributes.tolist(), names.attributes) == (
        [1, 1],
        [[0, 0]],
        ["red"],
    )


def test_coco_s_evaluation_images_are_left_out(scenes, tmp_path):
    edit_json(scenes / "image_data.json", lambda images: [images[n].update(coco_id=n + 3) for n in range(4)])
    assert ids_of(splits_of(scenes).training) == [4, 5, 6, 7, 8, 9]

    karpathy = tmp_path / "test_images.txt"
    karpathy.write_text("val2014/COCO_val2014_000000000004.jpg 4\nval2014/COCO_val2014_000000000009.jpg 9\n")
    questions = write_json(tmp_path / "questions.json", {"questions": [{"image_id": 6}]})
    training, validation, _ = splits_of(scenes, hold_out=0.25, exclude=[karpathy, questions])
    assert ids_of(training + validation) == [0, 2, 4, 5, 6, 7, 8, 9] and len(validation) == 2


@pytest.mark.parametrize("coco_id", [None, 3])
def test_a_list_that_excludes_nothing_is_refused(scenes, tmp_path, coco_id):
    edit_json(scenes / "image_data.json", lambda images: images[0].update(coco_id=coco_id))
    (wrong := tmp_path / "wrong.txt").write_text("5.jpg\n77\n")
    with pytest.raises(InputError, match=r"wrong\.txt: .*excludes nothing"):
        splits_of(scenes, exclude=[wrong])
    with rules_of(1):
        assert len(splits_of(scenes, exclude=[wrong]).training) == 10


def test_shards_that_exclude_nothing_do_not_let_coco_s_images_in(scenes, tmp_path):
    edit_json(scenes / "image_data.json", lambda images: [images[n].update(coco_id=n + 3) for n in range(2)])
    make_shards(tmp_path / "coco", [[]], records=[Record("3", coco_id=3)])
    assert ids_of(splits_of(scenes, exclude=[tmp_path / "coco"]).training) == list(range(1, 10))
    make_shards(tmp_path / "other", [[]], records=[Record("dog")])
    with pytest.raises(InputError, match=r"data\.exclude names none of the COCO ids"):
        splits_of(scenes, exclude=[tmp_path / "other"])


def test_many_missing_images_are_refused(scenes):
    for path in sorted(scenes.glob("images/*"))[:4]:
        path.unlink()
    with pytest.raises(InputError, match=r"4 missing images among 10 .*data\.max_damaged"):
        splits_of(scenes)
    assert len(splits_of(scenes, max_damaged=0.4).training) == 6


def test_boxes_follow_an_exif_turn(scenes):
    [example, *_] = splits_of(scenes).training
    plain = DetectorBatches([example], 96, 7)[np.arange(1)]
    (exif := Image.Exif())[0x0112] = 3
    Image.open(example.file).copy().save(example.file, exif=exif)
    turned = DetectorBatches([example], 96, 7)[np.arange(1)]
    expected = np.tile(plain.sizes[0], 2) - plain.objects.boxes[:, [2, 3, 0, 1]].numpy()
    assert turned.objects.boxes.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("objects", lambda images: images[2]["objects"][1].pop("w"), r"objects.json: \[2\]: objects\[1\].w"),
        ("objects", lambda images: images[2].update(image_id=77), "image 77 is not in image_data.json"),
        ("objects", list.clear, "no image of .* is left"),
        ("attributes", list.clear, "no training object has an attribute"),
        ("image_data", lambda images: images[1].update(width=0), r"image_data.json: \[1\]: width"),
    ],
)
def test_bad_annotations(scenes, file, change, message):
    edit_json(scenes / f"{file}.json", change)
    with pytest.raises(InputError, match=message):
        splits_of(scenes)


def test_boxes_stay_on_their_objects_when_images_are_resized_and_flipped(scenes):
    training, _, names = splits_of(scenes)
    plain, flipped = (
        DetectorBatches(training, 96, 7, seed=0, flip=flip)[np.arange(10)] for flip in (False, True)
    )
    assert 0 < (plain.pixels != flipped.pixels).flatten(1).any(1).sum() < 10
    blue = names.attributes.index("blue")
    centres = [
        pixels[int(box[1] + box[3]) // 2, int(box[0] + box[2]) // 2].tolist()
        for pixels, truth in zip(flipped.pixels, flipped.truths(), strict=True)
        for box in truth.boxes[truth.attributes[:, blue]]
    ]
    assert np.array(centres) == pytest.approx(np.tile((40, 80, 220), (len(centres), 1)), abs=25) and centres
