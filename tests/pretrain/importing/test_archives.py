import gzip
import io
import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from PIL import Image

from benchmarks.importing import BASE, official_shapes, pack, paddle_bytes
from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.common.tensors import load_checked_tensors
from pretrain.importing import ernie_vil
from pretrain.importing.ernie_vil import read_parameter
from pretrain.model.metadata import read_metadata
from pretrain.regions.bottom_up import checkpoints
from tests.pretrain.importing.small import CONFIG, write_small_release
from tests.pretrain.regions.bottom_up import small
from tests.pretrain.regions.bottom_up.port_layout import port_shapes, random_weights, write_pickle
from tests.support import extractor_info


@pytest.fixture
def release(tmp_path):
    return write_small_release(tmp_path / "release")


@pytest.fixture
def refused(vil_pretrain, tmp_path):
    def check(source, *fragments, flags=()):
        before = set(tmp_path.iterdir())
        vil_pretrain("import", source, *flags, "--out", tmp_path / "model").refused(*fragments)
        assert set(tmp_path.iterdir()) == before

    return check


def add(release, **shapes):
    for name, shape in shapes.items():
        (release / "params" / name).write_bytes(paddle_bytes(np.ones(shape)))


def test_the_layout_of_base_has_the_official_counts():
    shapes = official_shapes(BASE, 30_522, 2048).values()
    assert (len(shapes), sum(map(np.prod, shapes))) == (495, 235_707_392)


@given(array_shapes(max_dims=2, max_side=300) | st.just((16, 16_400)), st.data())
def test_a_parameter_reads_whole_or_not_at_all(shape, data):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    content = paddle_bytes(values)
    np.testing.assert_array_equal(read_parameter(content, "file"), values)
    for other in (
        content[: data.draw(st.integers(0, len(content) - 1))],
        content + b"\0",
        b"\1" + content[1:],
    ):
        with pytest.raises(InputError, match=r"^file: "):
            read_parameter(other, "file")


def test_it_fits_imported_features_however_its_texts_were_saved(vil_pretrain, release, tmp_path):
    for file in (release / "vocab.txt", release / "ernie_vil_config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n"))
    (release / "._ernie_vil_config.json").write_bytes(b"\0\5")
    add(release, mask_lm_out_fc=(3,))
    done = vil_pretrain("import", release, "--out", tmp_path / "new/model")
    assert "no weights of this model: mask_lm_out_fc" in done.err
    assert read_metadata(tmp_path / "new/model").extractor.is_same(extractor_info(identity="bottom-up"))
    vil_pretrain("import", release, "--out", release).refused("is not empty")


def test_no_name_in_an_archive_decides_where_a_file_goes(vil_pretrain, release, tmp_path):
    (work := tmp_path / "work").mkdir()
    with tarfile.open(work / "model.tar", "w") as tar:
        tar.add(release, "../outside")
        tar.addfile(tarfile.TarInfo(str(tmp_path / "absolute")), io.BytesIO())
        link = tarfile.TarInfo("../outside/params/link")
        link.type, link.linkname = tarfile.SYMTYPE, str(release / "vocab.txt")
        tar.addfile(link)
    assert vil_pretrain("import", work / "model.tar", "--out", work / "model").status == 0
    assert {path.name for path in [*tmp_path.iterdir(), *work.iterdir()]} == {
        "release",
        "work",
        "model.tar",
        "model",
    }


def test_a_cut_or_damaged_archive_is_refused(refused, release, tmp_path):
    archive = pack(release, tmp_path / "model.tar.gz")
    packed = archive.read_bytes()
    plain = gzip.decompress(packed)
    with tarfile.open(archive) as tar:
        last_header = tar.getmembers()[-1].offset
    cuts = [packed[:size] for size in (0, 5, 300, len(packed) // 2, len(packed) - 1)]
    for content in (*cuts, plain[:last_header], plain[: len(plain) // 2], b"<html>Not found</html>"):
        archive.write_bytes(content)
        refused(archive, archive, "cut short")
    stored = bytearray(gzip.compress(plain, 0))
    stored[stored.index((release / "params/word_embedding").read_bytes()[40:60])] ^= 1
    archive.write_bytes(stored)
    refused(archive, archive, "CRC")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t_biattention_id": [1]}, "t_biattention_id is [1], but our model can only express [2]"),
        ({"v_biattention_id": [1]}, "v_biattention_id is [1]"),
        ({"v_biattention_id": []}, "visual_layers"),
        ({"hidden_act": "relu"}, "hidden_act is relu"),
        ({"hidden_size": None}, "hidden_size: Input should be"),
        ({"num_attention_heads": 3}, "not a multiple"),
        ({"num_hidden_layers": 10**6}, "limit of 256 layers"),
        ({"num_hidden_layers": 2, "t_biattention_id": [1]}, "16 without a place (encoder_layer_2_"),
        ({"v_intermediate_size": 15}, "of another shape (encoder_colayer_0_vl_ffn_fc_0"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, refused, release):
    (release / "ernie_vil_config.json").write_text(json.dumps(CONFIG | change))
    refused(release, message)


FAULTS = [
    ("params/encoder_vlayer_0_ffn_fc_1.b_0", None, "1 missing (encoder_vlayer_0_ffn_fc_1.b_0)"),
    ("params/image_emb.w_0", None, "lacks the matrix image_emb.w_0"),
    ("params/image_loc.b_0", paddle_bytes(np.ones(12))[:-4], "image_loc.b_0: has 68 bytes"),
    ("params/image_loc.b_0", paddle_bytes(np.full(12, np.nan)), "image_loc.b_0 holds a value that is not"),
    ("vocab.txt", None, "no vocab.txt; give the release's with --vocabulary"),
    ("vocab.txt", b"[UNK]\n[CLS]\n[SEP]\n[MASK]\n", "word_embedding is"),
    ("vocab.txt", b"cat\n", "vocab.txt: is not BERT's"),
    ("other.json", b"{}", "holds 2 *.json"),
    ("ernie_vil_config.json", b"{", "ernie_vil_config.json: Invalid JSON"),
]


@pytest.mark.parametrize(("file", "content", "message"), FAULTS, ids=[message for *_, message in FAULTS])
def test_a_missing_or_faulty_file_is_named(file, content, message, refused, release):
    if content is None:
        (release / file).unlink()
    else:
        (release / file).write_bytes(content)
    refused(release, message)


def test_what_is_ambiguous_or_too_large_is_refused(refused, release, tmp_path, monkeypatch):
    refused(tmp_path / "absent", "No such file")
    add(release, vqa_fc_w_0=(10, 20), vqa_fc_b_0=(20,), vqa_fc_w_1=(20, 3), vqa_fc_b_1=(3,))
    refused(release, "--answers")
    (tmp_path / "two.txt").write_text("yes\nno\n")
    refused(
        release, "head of 2 answers", "vqa_fc_b_1 is [3] for [2]", flags=["--answers", tmp_path / "two.txt"]
    )
    (tmp_path / "code.pkl").write_bytes(pickle.dumps([print]))
    refused(release, "no code is run", flags=["--answers", tmp_path / "code.pkl"])
    add(release, **{"match_fc.w_0": (10, 1)})
    refused(release, "heads for retrieval, vqa; choose one with --head")
    refused(release, "1 missing (match_fc.b_0)", flags=["--head", "retrieval"])
    shutil.copytree(release / "params", release / "step_2")
    refused(release, "several models (params, step_2)")
    monkeypatch.setattr(ernie_vil, "MAX_BYTES", 1000)
    refused(release, "holds more than")


def test_one_vcr_head_serves_both_steps_and_a_head_can_be_left_out(vil_pretrain, release, tmp_path):
    add(release, **{"vcr_qar_fc.w_0": (10, 1), "vcr_qar_fc.b_0": (1,)})
    assert "will score both" in vil_pretrain("import", release, "--out", tmp_path / "vcr").err
    weights = load_checked_tensors(tmp_path / "vcr/model.safetensors")
    assert weights["answer_scorer.weight"].equal(weights["rationale_scorer.weight"])
    vil_pretrain("import", release, "--head", "none", "--out", tmp_path / "bare")
    assert read_metadata(tmp_path / "bare").head == {"heads": False}


def test_tied_to_the_detector_it_reads_photographs(vil_pretrain, refused, release, tmp_path, monkeypatch):
    config = small.config(caffe_strides=True)
    for name, value in {"CONFIG": config, "CLASS_COUNT": 5, "ATTRIBUTE_COUNT": 3}.items():
        monkeypatch.setattr(checkpoints, name, value)
    weights = random_weights(port_shapes(config.blocks, config.width, config.proposer_width, 5, 3))
    write_pickle(detector := tmp_path / "detector.pkl", weights)
    refused(release, detector, "features, not 13", flags=["--detector", detector])

    (tmp_path / "classes.txt").write_text("\n".join("abcde"))
    flags = ["--detector", detector, "--class_names", tmp_path / "classes.txt", "--out", tmp_path / "model"]
    vil_pretrain("import", write_small_release(tmp_path / "fitting", config.feature_width), *flags)
    model = PretrainingModel.from_pretrained(tmp_path / "model")
    assert model.extractor.class_names == list("abcde")
    assert (
        model.lazy_extractor.regions(Image.new("RGB", (60, 40), "red")).features.shape[1]
        == config.feature_width
    )
