import re

import yaml
from huggingface_hub import ModelCard

from pretrain import PretrainingModel
from pretrain.common.hub import quiet_transformers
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
    assert evaluation["flags"] == f"--shards {shards}" and type(evaluation["pairs"]) is int
    assert evaluation["loss"] == yaml.safe_load(done.out)["loss"]
    assert earlier["Figures"]["steps"] == 3 and "Evaluations" not in earlier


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
