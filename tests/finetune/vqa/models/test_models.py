from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.autograd import grad
from torch.testing import assert_close

from finetune import VqaModel
from finetune.data import Examples
from finetune.vqa.data import VqaBatch, VqaBatches
from finetune.vqa.faithfulness import grad_cam, kept_regions
from finetune.vqa.models import ARCHITECTURES, model_class
from finetune.vqa.questions import Question
from finetune.vqa.spec import VQA
from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.layers import compile_layers
from pretrain.inference.loop import map_examples
from pretrain.model.attention import AttentionLayer
from pretrain.model.packing import pack_regions
from pretrain.recipes.reader import read_recipe
from pretrain.regions.types import ExtractorInfo
from tests.finetune.vqa import plain
from tests.finetune.vqa.small import MCAN_FORMS, QUESTIONS, SIZES, model_flags, small_model, task_of
from tests.support import random_regions


def images(*counts, seed=0):
    rng = np.random.default_rng(seed)
    return [random_regions(rng, count=count) for count in counts]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (["updn"], 18_880_577),
        (["mcan-small"], 51_640_891),
        (["mcan-small", "--model.layers", "2"], 22_215_227),
        (["mcan-large"], 195_551_291),
    ],
)
def test_parameters_besides_the_embedding_count_as_in_the_released_models(flags, count):
    recipe = read_recipe(VQA, ["--data.shards=s", "--data.questions=q", "--out=o", "--recipe", *flags])
    model_type, answers = model_class(recipe.architecture), list(map(str, range(3129)))
    tokenizer = model_type.new_tokenizer(recipe.model, QUESTIONS)
    with torch.device("meta"):
        model = model_type(recipe.model, tokenizer, ExtractorInfo("imported", "", 2048), answers)
    assert sum(weight.numel() for weight in model.parameters()) - model.words.weight.numel() == count


@pytest.mark.parametrize(
    ("name", "form"), [("butd", {}), ("updn", {}), *(("mcan", f) for f in MCAN_FORMS)], ids=str
)
def test_packed_baselines_equal_their_equations(name, form):
    model, batch = small_model(name, **form), images(3, 7, 1)
    output = model(*model.packer.pack(QUESTIONS, batch))
    expected = []
    for question, image, attention in zip(QUESTIONS, batch, output.attention, strict=True):
        words = torch.from_numpy(model.tokenizer.encode([question], 14).ids)
        logits, alpha = getattr(plain, name)(model, words, torch.from_numpy(image.features).float())
        assert_close(attention, torch.cat([alpha, torch.zeros(7 - len(alpha))]), atol=1e-5, rtol=1e-4)
        expected.append(logits)
    assert_close(output.logits, torch.stack(expected), atol=1e-4, rtol=1e-4)
    fast, slow = (
        grad(logits.sin().sum(), list(model.parameters()))
        for logits in (output.logits, torch.stack(expected))
    )
    assert_close(fast, slow, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_padding_and_batch_mates_change_nothing(name, tokenizer):
    model = small_model(name, tokenizer)
    question = st.lists(st.sampled_from([*" ".join(QUESTIONS).split(), "unseen", "?"]), max_size=20).map(
        " ".join
    )

    @settings(max_examples=15)
    @given(st.lists(st.tuples(question, st.integers(1, 12)), min_size=2, max_size=5), st.sampled_from([1, 8]))
    @torch.no_grad()
    def check(samples, grid_step):
        texts, batch = [text for text, _ in samples], images(*(count for _, count in samples))
        alone = [
            model(*model.packer.pack([t], [image])).logits for t, image in zip(texts, batch, strict=True)
        ]
        packer = replace(model.packer, grid_step=grid_step)
        assert_close(model(*packer.pack(texts, batch)).logits, torch.cat(alone), atol=1e-4, rtol=1e-4)

    check()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_model_loads_whole(name, tokenizer, tmp_path):
    model = small_model(name, tokenizer, mixin=True)
    model.save_pretrained(tmp_path)
    loaded, asked = VqaModel.from_pretrained(tmp_path), (QUESTIONS, images(3, 7, 1))
    assert (type(loaded), loaded.config, loaded.answers) == (type(model), model.config, model.answers)
    assert_close(loaded(*loaded.packer.pack(*asked)), model(*model.packer.pack(*asked)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [("updn", ["what", "'s", "a", "t-shirt", "/", "cap!"]), ("mcan", ["whats", "a", "t", "shirt", "cap"])],
)
def test_each_baseline_spells_like_its_released_code(name, words):
    question, model_type = "What's a T-shirt, / cap!?", model_class(name)
    tokenizer = model_type.new_tokenizer(model_type.config_type(), [question])
    assert tokenizer.encode([question], 14).ids.tolist() == [tokenizer.vocabulary[word] for word in words]
    assert tokenizer.encode(["a " * 20, "zebra"], 14).ids.tolist() == [tokenizer.vocabulary["a"]] * 14 + [0]


def test_ernie_vil_exposes_what_cls_really_attends_to(tokenizer, monkeypatch):
    model, calls, attend = small_model("ernie-vil", tokenizer), [], AttentionLayer.attend
    monkeypatch.setattr(AttentionLayer, "attend", lambda *given: calls.append(given[1:]) or attend(*given))
    attention = model(*model.packer.pack(QUESTIONS, images(3, 7, 1))).attention
    queries, keys = calls[-4][:2]  # before the other direction, and each stream's last layer
    weights = (queries[0] * keys[1:4]).sum(-1).T.div(keys.shape[-1] ** 0.5).softmax(-1)
    assert_close(attention[0], torch.cat([weights.mean(0), torch.zeros(4)]))


@pytest.mark.parametrize("name", ["updn", "ernie-vil"])
def test_zeroing_regions_on_the_device_equals_packing_them_hidden(name, tokenizer):
    packer, batch = small_model(name, tokenizer).packer, images(3, 2, 1)
    hidden = torch.tensor([[False, True, False], [True, True, False], [False, False, True]])
    expected = pack_regions(batch, packer.image_token, hidden=np.array([0, 1, 0, 1, 1, 0], bool))
    assert_close(packer.zeroed(packer.pack(QUESTIONS, batch)[1], hidden).features, expected.features)


@pytest.mark.parametrize("name", ["updn", "ernie-vil"])
def test_grad_cam_is_the_slope_along_all_of_a_regions_features(name, tokenizer):
    model, batch = small_model(name, tokenizer), images(2, 4)
    text, regions = model.packer.pack(QUESTIONS[:2], batch)
    scores = grad_cam(model, VqaBatch(text, regions, None, None, None, {}))

    def explained(shift):
        features = regions.features.double()
        features[-2] += shift
        shifted = model.packer.zeroed(
            regions._replace(features=features), torch.zeros(2, 4, dtype=torch.bool)
        )
        return (
            model.answer_decoder(model.double().encode(text, shifted).hidden)[1].topk(5).values.sum().item()
        )

    assert scores[1, 2].item() == pytest.approx(
        (explained(1e-3) - explained(-1e-3)) / 2e-3, rel=0.02, abs=1e-4
    )


def test_faithfulness_keeps_a_share_of_each_images_own_regions():
    scores = torch.tensor([[0.1, 0.4, 0.3, 0.2], [-0.3, -0.7, 0.0, 0.0]])
    present = torch.tensor([[True] * 4, [True, True, False, False]])
    assert kept_regions(scores, present, "top", 50).tolist() == [[0, 1, 1, 0], [1, 0, 0, 0]]
    assert kept_regions(scores, present, "bottom", 10).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_mcan_still_attends_to_a_zeroed_region():
    model, [image] = small_model("mcan"), images(3)
    blank = replace(image, features=np.zeros_like(image.features))
    assert_close(model(*model.packer.pack(QUESTIONS[:1], [blank])).attention, torch.full((1, 3), 1 / 3))


@pytest.mark.parametrize("architecture", ["updn", "ernie-vil"])
def test_a_gpus_wider_grids_leave_attreg_as_it_is(architecture, data_flags, glove, tokenizer, tmp_path):
    task = task_of(
        "--recipe",
        "updn-attreg",
        *data_flags,
        "--data.glove",
        glove,
        "--out",
        tmp_path,
        *model_flags(SIZES["updn"]),
    )
    model = small_model(architecture, tokenizer)
    model.answer_decoder = torch.nn.Linear(model.answer_decoder.in_features, len(task.module.answers))
    results = []
    for grid_step in (1, 16):
        task.batches.packer = task.losses.packer = replace(model.packer, grid_step=grid_step)
        results.append(task.losses(model, task.batches[np.arange(40)]))
    assert results[0]["attreg"].count > 0
    assert_close(*results)


def test_compiled_mcan_has_a_graph_for_each_stream_and_the_same_gradients():
    eager, compiled = small_model("mcan"), small_model("mcan")
    torch.compiler.reset()
    counters.clear()
    compile_layers(compiled)
    with torch.compiler.set_stance(force_backend="eager"):
        for counts in [(3, 7, 1), (9, 2), (4, 4, 5)]:
            inputs = replace(eager.packer, grid_step=8).pack(QUESTIONS[: len(counts)], images(*counts))
            assert_close(*(grad(m(*inputs).logits.sin().sum(), [*m.parameters()]) for m in (eager, compiled)))
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (2, {})


@torch.no_grad()
def test_prediction_reads_an_image_once_for_all_its_questions(shards, monkeypatch):
    model, read, usual_read = small_model("updn"), [], shards.regions_of
    texts, numbers = QUESTIONS * 8, np.tile(np.arange(6), 4)
    expected = model(*model.packer.pack(texts, usual_read(numbers))).logits
    monkeypatch.setattr(shards, "regions_of", lambda wanted: read.extend(wanted) or usual_read(wanted))
    examples = Examples([Question(image=0, text=text, id=0) for text in texts], numbers, None)
    batches, ranks = VqaBatches(shards, model, examples), Ranks(0, 1, torch.device("cpu"))
    logits = map_examples(lambda batch: model(batch.text, batch.regions).logits, batches, ranks, 8)
    assert_close(logits.float(), expected)
    assert read == list(range(6))
