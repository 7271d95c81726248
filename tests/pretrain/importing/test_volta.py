import pytest
import torch

from pretrain import PretrainingModel
from pretrain.importing.volta import import_volta
from tests.support import FEATURE_WIDTH, VOCABULARY, extractor_info, write_json

TEXT, VISUAL, CO, CLASSES = 8, 12, 10, 22
CONFIG = {
    "hidden_size": TEXT,
    "num_attention_heads": 2,
    "intermediate_size": 14,
    "v_hidden_size": VISUAL,
    "v_num_attention_heads": 3,
    "v_intermediate_size": 14,
    "pooler_size": CO,
    "max_position_embeddings": 40,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.1,
    "add_global_imgfeat": "first",
    "tt_attn_sublayers": [0, 4],
    "tv_attn_sublayers": [2],
    "vt_attn_sublayers": [2],
    "vv_attn_sublayers": [4],
    "sublayer2attn_hidden_size": {"2": CO},
    "sublayer2num_attention_heads": {"2": 5},
    "sublayer2v_attn_hidden_size": {"2": CO},
    "sublayer2v_num_attention_heads": {"2": 5},
}


def volta_tensors():
    shapes = {
        "bert.embeddings.LayerNorm": (TEXT,),
        "bert.v_embeddings.image_embeddings": (VISUAL, FEATURE_WIDTH),
        "bert.v_embeddings.image_location_embeddings": (VISUAL, 5),
        "bert.v_embeddings.LayerNorm": (VISUAL,),
        "bert.t_pooler.dense": (CO, TEXT),
        "bert.v_pooler.dense": (CO, VISUAL),
        "cls.bi_seq_relationship": (2, CO),
        "cls.imagePredictions.decoder_dict.0": (CLASSES, VISUAL),
    }
    for head, width in (("predictions", TEXT), ("imagePredictions", VISUAL)):
        shapes |= {f"cls.{head}.transform.dense": (width, width), f"cls.{head}.transform.LayerNorm": (width,)}
    for n, side, width in [(0, "", TEXT), (2, "", TEXT), (4, "", TEXT), (2, "v_", VISUAL), (4, "v_", VISUAL)]:
        inner, first, second = (
            CO if n == 2 else width,
            f"bert.encoder.layer.{n}",
            f"bert.encoder.layer.{n + 1}",
        )
        shapes |= {
            f"{first}.attention_self.{side}{role}": (inner, width) for role in ("query", "key", "value")
        }
        shapes[f"{second}.intermediate.{side}dense"] = (14, width)
        for output, inputs in ((f"{first}.attention_output", inner), (f"{second}.output", 14)):
            shapes |= {f"{output}.{side}dense": (width, inputs), f"{output}.{side}LayerNorm": (width,)}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    for table, rows in (("word", len(VOCABULARY)), ("position", 40), ("token_type", 2)):
        tensors[f"bert.embeddings.{table}_embeddings.weight"] = torch.randn(rows, TEXT)
    tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"]
    return tensors | {"cls.predictions.bias": torch.randn(len(VOCABULARY))}


@pytest.fixture
def run(vil_pretrain, tmp_path):
    def run(tensors, legacy=False, **changes):
        torch.save(tensors, tmp_path / "model.bin", _use_new_zipfile_serialization=not legacy)
        (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
        flags = ["--config", write_json(tmp_path / "config.json", CONFIG | changes)]
        flags += ["--vocabulary", tmp_path / "vocab.txt", "--out", tmp_path / "model"]
        return vil_pretrain("import", tmp_path / "model.bin", *flags)

    return run


@pytest.mark.parametrize("legacy", [False, True])
def test_it_imports_with_its_pretraining_heads(legacy, run, tmp_path):
    theirs = volta_tensors()
    assert run({"module." * legacy + name: tensor for name, tensor in theirs.items()}, legacy).status == 0
    model = PretrainingModel.from_pretrained(tmp_path / "model")
    assert (model.config.norm_epsilon, model.config.co_heads, model.extractor.class_count) == (
        1e-12,
        5,
        CLASSES,
    )
    assert model.matching_decoder.weight[1].equal(theirs["cls.bi_seq_relationship.weight"][0])
    keys = model.backbone.co_attention[0].visual_qkv.weight[CO : 2 * CO]
    assert keys.equal(theirs["bert.encoder.layer.2.attention_self.v_key.weight"])
    norm = model.backbone.text_layers[1].feed_forward.output.norm
    assert norm.bias.equal(theirs["bert.encoder.layer.5.output.LayerNorm.bias"])


def test_a_detector_s_classes_lack_the_background(run, tmp_path):
    run(theirs := volta_tensors())
    model = import_volta(*(tmp_path / name for name in ("model.bin", "config.json", "vocab.txt")))
    detector = extractor_info()
    detector.settings["weights"] = "detector.pkl"
    model.fit_to_detector(detector)
    assert model.weights["region_decoder.bias"].equal(theirs["cls.imagePredictions.decoder_dict.0.bias"][1:])
    detector.feature_width += 1
    with pytest.raises(ValueError, match="gives 14 features, not 13"):
        model.fit_to_detector(detector)


def test_a_fine_tuned_one_gives_its_backbone(run, tmp_path):
    tensors = {name: tensor for name, tensor in volta_tensors().items() if name.startswith("bert.")}
    assert "left out: clfs_dict.TASK1.bias" in run(tensors | {"clfs_dict.TASK1.bias": torch.ones(1)}).err
    assert not PretrainingModel.from_pretrained(tmp_path / "model").has_heads


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fusion_method": "sum"}, "fusion_method is sum"),
        ({"pooler_size": 20}, "pooler_size is 20, but our model can only express 10"),
        ({"tv_attn_sublayers": [0]}, "tv_attn_sublayers is [0]"),
        ({"tv_attn_sublayers": 3}, "its sublayers"),
        ({"add_global_imgfeat": "last"}, "add_global_imgfeat is last"),
        ({"sublayer2num_attention_heads": {"0": 4, "2": 5}}, "heads in sublayer 0 is 4"),
    ],
)
def test_another_architecture_is_refused(change, message, run):
    run({}, **change).refused("config.json", message)


def test_code_in_a_checkpoint_is_not_run(run, vil_pretrain, tmp_path):
    class Program:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    run({"weight": Program()}).refused("cannot be read as weights")
    vil_pretrain("import", tmp_path / "model.bin", "--out", tmp_path / "model").refused("needs --config")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "model").exists()
