import re
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard

from pretrain import PretrainingModel
from pretrain.common.hub import quiet_transformers
from pretrain.common.model_card import without_paths
from tests.support import metrics_of


def sections_of(folder):
    found = re.findall(r"## (\w+)\n\n```yaml\n(.*?)^```", (folder / "README.md").read_text(), re.S | re.M)
    return {title: yaml.safe_load(content) for title, content in found}


def test_a_run_s_export_has_its_recipe_data_extractor_and_figures(pretrained, shards):
    card = sections_of(pretrained / "model")
    assert card["Recipe"]["optimizer"]["learning_rate"] == 0.01 and card["Extractor"]["identity"] == "random"
    assert card["Data"]["shards"][0]["captions"] == shards.caption_count
    assert card["Figures"]["last_training_batch"]["loss"] == metrics_of(pretrained)[-1]["loss"]
    assert ModelCard.load(pretrained / "model" / "README.md").data.library_name == "scenevil"


def test_an_export_has_the_evaluations_of_its_own_weights(vil_pretrain, copied_run, shards, tmp_path):
    done = vil_pretrain(
        "evaluate", copied_run / "model", "--shards", shards, "--retrieval_images", 0, "--json"
    )
    for step in (3, 6):
        vil_pretrain("export", copied_run / f"checkpoints/step-{step:08d}", "--out", tmp_path / str(step))
    earlier, last = (sections_of(tmp_path / step) for step in "36")
    [evaluation] = last["Evaluations"]
    assert re.fullmatch(r"--shards shards\d+#\w{6}", evaluation["flags"]) and type(evaluation["pairs"]) is int
    assert evaluation["loss"] == yaml.safe_load(done.out)["loss"]
    assert earlier["Figures"]["steps"] == 3 and "Evaluations" not in earlier


def test_no_shared_file_names_a_folder_of_this_machine(vil_pretrain, copied_run, shards, tmp_path):
    private = shutil.copytree(shards.folders[0], tmp_path / "private project" / "held out")
    vil_pretrain("evaluate", copied_run / "model", "--shards", private, private, "--retrieval_images", 0)
    model = PretrainingModel.from_pretrained(copied_run / "model", extractor_weights=private)
    model.save_pretrained(tmp_path / "saved")
    vil_pretrain("export", copied_run, "--out", tmp_path / "exported")
    assert sections_of(tmp_path / "exported")["Evaluations"][0]["flags"].count("held out#") == 2
    for folder in (
        tmp_path / "saved",
        tmp_path / "exported",
        copied_run / "model",
        copied_run / "evaluations",
    ):
        for file in folder.iterdir():
            assert not re.search(rb"private project|/pytest-", file.read_bytes()), file


@pytest.mark.parametrize(
    "place", ["/home/me/val/", "~/val", "../me/val", r"C:\me\val", "https://me:pw@127.0.0.1/val?token=a/b"]
)
def test_a_place_is_shared_by_its_last_name(place):
    assert without_paths({"shards": [place, "owner/name"]}) == {"shards": ["val", "owner/name"]}


def test_saving_drops_figures_that_may_no_longer_hold_but_keeps_an_edited_card(copied_run):
    model = PretrainingModel.from_pretrained(folder := copied_run / "model")
    model.save_pretrained(folder)
    assert list(sections_of(folder)) == ["Extractor", "Model"]
    (folder / "README.md").write_text(edited := "Mine.\n" + (folder / "README.md").read_text())
    model.save_pretrained(folder)
    assert (folder / "README.md").read_text() == edited


def test_transformers_pads_with_an_export_s_tokenizer(pretrained, tokenizer):
    theirs = quiet_transformers().AutoTokenizer.from_pretrained(pretrained / "model")
    batch = theirs(["a red star", "a"], padding=True, return_tensors="np")
    assert batch["input_ids"][1, 3:].tolist() == [tokenizer.vocabulary["[PAD]"]] * 2
    ours = tokenizer.encode(["a red star", "a"], 36).ids
    assert batch["input_ids"][batch["attention_mask"] == 1].tolist() == ours.tolist()
