"""Time and memory of `vil-pretrain import`, on an archive of ERNIE-ViL base's size with random weights."""

import argparse
import json
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

BASE = {
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "hidden_size": 768,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "sent_type_vocab_size": 4,
    "v_hidden_size": 1024,
    "v_num_attention_heads": 8,
    "v_intermediate_size": 1024,
    "co_hidden_size": 1024,
    "co_num_attention_heads": 8,
    "v_biattention_id": [0, 1, 2, 3, 4, 5],
    "t_biattention_id": [6, 7, 8, 9, 10, 11],
}


def official_shapes(config: dict, words: int, features: int) -> dict[str, tuple[int, ...]]:
    text, visual, co = (config[f"{part}hidden_size"] for part in ("", "v_", "co_"))
    shapes: dict[str, tuple[int, ...]] = {
        "word_embedding": (words, text),
        "pos_embedding": (config["max_position_embeddings"], text),
        "sent_embedding": (config["sent_type_vocab_size"], text),
    }
    linears = {"image_emb": (features, visual), "image_loc": (5, visual)}
    linears |= {"pooled_fc_text": (text, co), "pooled_fc_image": (visual, co)}
    norms = {"pre_encoder": text, "vl_pre_encoder": visual}
    # Its name, then the widths of its stream, of the stream that it reads, of attention and of the FFN.
    layers = [(f"encoder_layer_{n}", text, text, text, 4 * text) for n in range(config["num_hidden_layers"])]
    for n in config["v_biattention_id"]:
        layers += [
            (f"encoder_vlayer_{n}", visual, visual, visual, config["v_intermediate_size"]),
            (f"encoder_colayer_{n}", text, visual, co, 4 * text),
            (f"encoder_colayer_{n}_vl", visual, text, co, config["v_intermediate_size"]),
        ]
    for name, own, read, inner, ffn in layers:
        roles = {"query": (own, inner), "key": (read, inner), "value": (read, inner), "output": (inner, own)}
        linears |= {f"{name}_multi_head_att_{role}_fc": shape for role, shape in roles.items()}
        linears |= {f"{name}_ffn_fc_0": (own, ffn), f"{name}_ffn_fc_1": (ffn, own)}
        norms |= {f"{name}_post_att": own, f"{name}_post_ffn": own}
    for name, shape in linears.items():
        shapes |= {f"{name}.w_0": shape, f"{name}.b_0": shape[1:]}
    for name, width in norms.items():
        shapes |= {f"{name}_layer_norm_scale": (width,), f"{name}_layer_norm_bias": (width,)}
    return shapes


def paddle_bytes(values: np.ndarray) -> bytes:
    message = bytearray(b"\x08\x05")
    for size in values.shape:
        message.append(0x10)
        while size > 0x7F:
            message.append(size & 0x7F | 0x80)
            size >>= 7
        message.append(size)
    return struct.pack("<16xi", len(message)) + message + values.astype("<f4").tobytes()


def write_release(folder: Path, config: dict, vocabulary: list[str], features: int) -> Path:
    """Laid out like an unpacked release."""
    (folder / "params").mkdir(parents=True)
    (folder / "ernie_vil_config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    rng = np.random.default_rng(0)
    for name, shape in official_shapes(config, len(vocabulary), features).items():
        values = 0.02 * rng.standard_normal(shape, np.float32) + name.endswith("_scale")
        (folder / "params" / name).write_bytes(paddle_bytes(values))
    return folder


def pack(folder: Path, archive: Path) -> Path:
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder, to keep the model in")
    options = parser.parse_args()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(30_517))]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        archive = pack(write_release(work / "base", BASE, vocabulary, 2048), work / "base.tar.gz")
        command = [
            sys.executable,
            "-m",
            "pretrain",
            "import",
            archive,
            "--out",
            options.out or work / "model",
        ]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": usage.ru_maxrss * 1024e-9,
    }
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
