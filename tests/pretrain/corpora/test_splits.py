from pathlib import Path

import pytest

from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.corpora.lists import read_image_list
from pretrain.corpora.splits import (
    BLANK,
    choose_splits,
    select_splits,
    split_of_cell,
    split_of_folder,
    split_of_image,
    splits_of_files,
)


@pytest.mark.parametrize(
    ("present", "wanted", "chosen"),
    [
        ("train restval val test", "", "train restval"),
        (f"training train2014 train-dev {BLANK}", "", "training train2014"),
        ("test", "", "test"),
        ("train test", "ALL", "train test"),
        ("train validation", "Val", "validation"),
        ("testa testab testbc val", "testB", "testab testbc"),
        ("testa testb test-dev", "test", "testa testb"),
        ("dev val", "val", "val"),
        ("train testa testb", "testA train", "train testa"),
    ],
)
def test_the_training_splits_are_the_default(present, wanted, chosen):
    assert choose_splits(present.split(), wanted.split(), "t.csv") == set(chosen.split())


@pytest.mark.parametrize(
    ("present", "wanted", "message"),
    [
        (["val", "test"], [], "t.csv: its splits are test, val, and none is for training"),
        (["0", "1"], [], "none is for training"),
        (["train", "testa"], ["testb"], "not testb"),
        ([""], ["val"], "leave out --split"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(present, wanted, message):
    with pytest.raises(InputError, match=message):
        choose_splits(present, wanted, "t.csv")


def test_other_splits_are_counted_in_the_log(caplog):
    caplog.set_level("INFO")
    assert select_splits(["train", "test", "", "test"], str, (), "t.csv") == ["train", ""]
    assert "t.csv: left out 2 of test" in caplog.text


@pytest.mark.parametrize(
    "splits",
    [
        {"train-00000-of-00001.parquet": "train", "validation.parquet": "validation", "contest.parquet": ""},
        {"/home/dev/d/train/0.tar": "train", "/home/dev/d/test/0.tar": "test", "/home/dev/d/0.tar": ""},
        {"eval_data-train.csv": "train", "eval_data-TestSet.csv": "test", "eval_data_devset.csv": "dev"},
        {"captions_train2014.json": "train", "captions_val2014.json": "", "captions_val2017.json": "val"},
        {"test_project/a.csv": "", "coco/train.csv": "train", "/home/val/b.csv": "", "/dev/shm/c.csv": ""},
        {"sbu/0.tar": "", "cc_val/0.tar": "val", "val_images/0.tar": "val"},
        {"train_cc/0.tar": "train", "test_cc/0.tar": "test"},
        {"test-0.tar": "test", "test-1.tar": "test"},
    ],
)
def test_a_file_has_the_split_of_its_name_or_folder(splits):
    assert splits_of_files(list(map(Path, splits))) == list(splits.values())


def test_only_a_folder_that_is_named_for_a_split_is_one():
    folders = {"Test/train": "test", "a/train_images": "train", "val2017": "val", "test_tubes": "", "": ""}
    assert {folder: split_of_folder(folder) for folder in folders} == folders
    assert [split_of_image(f"/home/dev/{folder}/1.jpg") for folder in ("photos", "val")] == ["", "val"]


@pytest.mark.parametrize(
    "text",
    [
        "image,subset\na.jpg,\uff54rain.\nb.jpg,val\nc.jpg,test\n",
        "image,Split\na.jpg,Train\nb.jpg,val\nc.jpg,\n",
        '[{"image": "a.jpg", "split": "train"}, {"image": "b.jpg", "split": "test"}, {"image": "c.jpg"}]',
        '{"image": "b.jpg", "split": "train"}\n{"image": "c.jpg", "split": "train"}\n',
    ],
)
def test_an_exclusion_list_with_several_splits_spares_its_training_rows(tmp_path, text):
    (path := tmp_path / "list").write_text(text)
    assert read_image_list(path) == {"b.jpg", "c.jpg"}


def test_a_column_of_other_subsets_names_no_split():
    splits, others = ["test", "testa", "test-dev", "val2014", "train_set"], ["animals", "test tubes", "a", ""]
    assert [split_of_cell("Subset", cell.title()) for cell in splits + others] == splits + [""] * len(others)


def test_a_run_of_release_0_1_keeps_excluding_a_tables_training_rows(tmp_path):
    (path := tmp_path / "list.csv").write_text("image,split\na.jpg,train\nb.jpg,val\n")
    with rules_of(1):
        assert read_image_list(path) == {"a.jpg", "b.jpg"}


@pytest.mark.parametrize("text", ["b.jpg\nc.jpg", "image,split\na.jpg,train\nb.jpg,val\nc.jpg,test"])
def test_a_markdown_fence_hides_no_name_of_an_exclusion_list(tmp_path, text):
    (path := tmp_path / "list").write_text(f"```\n{text}\n```\n")
    assert read_image_list(path) - {"```"} == {"b.jpg", "c.jpg"}
