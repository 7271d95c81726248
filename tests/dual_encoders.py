"""Miniature dual encoders with random weights, saved as their real checkpoints are."""

import io
import string

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image

FAMILIES = ("siglip", "siglip2", "clip")
TEXTS = ["A red star.", "the small blue circle is above a large square", "two green triangles", "a cat"]
WIDTH, TEXT_LENGTH = 32, 24

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = _SIZES | {"image_size": 32, "patch_size": 8}


def blotches(seed, size=(60, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)).resize(size)


def _tokenizer(family, folder):
    letters = string.ascii_lowercase
    if family == "siglip":
        model = io.BytesIO()
        settings = {"vocab_size": 45, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        lines = iter([*map(str.lower, TEXTS), letters])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **settings)
        (folder / "spiece.model").write_bytes(model.getvalue())
        return transformers.SiglipTokenizer(str(folder / "spiece.model"), model_max_length=TEXT_LENGTH)
    if family == "siglip2":  # Gemma's, which knows neither the length nor the lower case of its training
        pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
        return transformers.GemmaTokenizer({piece: n for n, piece in enumerate(pieces)}, [])
    pieces = [*letters, *(f"{letter}</w>" for letter in f"{letters}."), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer({piece: n for n, piece in enumerate(pieces)}, [])


def write_dual_encoder(folder, family="siglip", seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(family, folder)
    text = _SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": TEXT_LENGTH}
    text |= {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    torch.manual_seed(seed)
    if family == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=20)
        model, crop = transformers.CLIPModel(config), {"height": 32, "width": 32}
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=crop)
    else:
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
        model.logit_scale.data.fill_(3)
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def own_outputs(folder, images, texts):
    """What transformers gives, when it is called as the model's documentation says."""
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    settings = {"truncation": True, "max_length": TEXT_LENGTH, "return_tensors": "pt"}
    if model.config.model_type == "clip":
        return model(**pixels, **tokenizer(texts, padding=True, **settings))
    ids = tokenizer([text.lower() for text in texts], padding="max_length", **settings).input_ids
    return model(**pixels, input_ids=ids)
