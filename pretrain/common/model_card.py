"""README.md of an exported model, which the Hugging Face hub shows as its model card."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from pretrain.common.files import atomic_write, read_json, reading, writing

CARD_FILE = "README.md"

_USES = {
    "pretraining": "vil-pretrain embed MODEL --shards SHARDS --out vectors.npz",
    "detector": "vil-pretrain shard --extractor bottom-up --weights MODEL --images DIR --out SHARDS",
}


def write_card(folder: Path, sections: Mapping[str, Any] | None = None) -> None:
    """Describe the model in `folder`, with further `sections`. A card that someone has edited stays."""
    path, config = folder / CARD_FILE, folder / "config.json"
    with reading(path):
        if not config.exists() or (path.exists() and not _is_unedited(path.read_bytes())):
            return
    description = read_json(config, dict[str, Any])
    kind = description.get("kind", "stored")
    extractor = {
        key: value for key, value in description.get("extractor", {}).items() if not key.endswith("_names")
    }
    lines = [
        f"---\n{yaml.safe_dump({'library_name': 'scenevil', 'tags': ['vision-language', kind]})}---",
        f"# A SceneViL {kind} model",
        "MODEL is this folder, or its name on the hub. Regions must come from the model's own extractor.",
        f"```bash\n{_USES.get(kind, 'vil-finetune evaluate MODEL --help')}\n```",
    ]
    # As YAML, in which users' names and paths stay text.
    for title, content in {"Extractor": extractor, **(sections or {"Model": description["model"]})}.items():
        if content:
            lines += [f"## {title}", f"```yaml\n{yaml.safe_dump(content, sort_keys=False, width=200)}```"]
    text = "\n\n".join([*lines, ""]).encode()
    with writing(path), atomic_write(path) as temporary:
        temporary.write_bytes(text + _signature(text))


def _signature(text: bytes) -> bytes:
    return f"<!-- {hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _is_unedited(card: bytes) -> bool:
    return card.endswith(_signature(card[: -len(_signature(b""))]))
