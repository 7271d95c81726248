"""An exported model's README.md, which the hub shows as its card, and keeping paths out of shared files."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from pretrain.common.files import atomic_write, read_json, reading, writing

CARD_FILE = "README.md"

_PLACE = re.compile(r"\w+://|(~\w*|\.\.?|\w:)?[/\\]")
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
    metadata = read_json(config, dict[str, Any])
    kind = metadata.get("kind", "stored")
    extractor = {
        key: value for key, value in metadata.get("extractor", {}).items() if not key.endswith("_names")
    }
    lines = [
        f"---\n{yaml.safe_dump({'library_name': 'scenevil', 'tags': ['vision-language', kind]})}---",
        f"# A SceneViL {kind} model",
        "MODEL is this folder, or its name on the hub. Regions must come from the model's own extractor.",
        f"```bash\n{_USES.get(kind, 'vil-finetune evaluate MODEL --help')}\n```",
    ]
    # As YAML, in which users' names stay text.
    for title, content in {"Extractor": extractor, **(sections or {"Model": metadata["model"]})}.items():
        if content:
            lines += [
                f"## {title}",
                f"```yaml\n{yaml.safe_dump(without_paths(content), sort_keys=False, width=200)}```",
            ]
    text = "\n\n".join([*lines, ""]).encode()
    with writing(path), atomic_write(path) as temporary:
        temporary.write_bytes(text + _signature(text))


def without_paths(value: Any) -> Any:
    """A JSON value with each path or URL cut to its last name, for a file that may be shared."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if isinstance(value, str) and _PLACE.match(value):
        return PureWindowsPath(re.sub(r"^\w+://[^/]*|\?.*", "", value)).name or "remote"
    return value


def with_short_places(text: str) -> str:
    """Spell each absolute path or URL as its last name and a hash, which tells `a/val` from `b/val`."""

    def shortened(place: re.Match[str]) -> str:
        return f"{without_paths(place[0])}#{hashlib.sha256(ascii(place[0]).encode()).hexdigest()[:6]}"

    return re.sub(r"(?<!\S)(/|\w+://).*?(?=[:;,] | /| \w+://| --|$)", shortened, text, flags=re.DOTALL)


def _signature(text: bytes) -> bytes:
    return f"<!-- {hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _is_unedited(card: bytes) -> bool:
    return card.endswith(_signature(card[: -len(_signature(b""))]))
