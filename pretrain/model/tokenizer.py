"""Text to packed token ids, on the tokenizers library alone."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import read_json, read_text
from pretrain.common.hub import is_cached, loading, quiet_transformers

_TOKENIZER_FILE = "tokenizer.json"
_SETTINGS_FILE = "tokenizer_config.json"
# For transformers' sake, which pads only with a token that it was told of. BERT's spelling, then RoBERTa's.
_ROLES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
}


class Tokens(NamedTuple):
    """Several texts' tokens, end to end. With a BERT tokenizer, each text is [CLS] ... [SEP]."""

    ids: NDArray[np.int64]  # [T]
    lengths: NDArray[np.int64]  # [B]
    spans: NDArray[np.int64]  # [T, 2], characters of its own text; empty for [CLS] and [SEP]


class SentenceTokens(NamedTuple):
    """The tokens of several sentence pairs, end to end, with the segment of each."""

    ids: NDArray[np.int64]  # [T]
    lengths: NDArray[np.int64]  # [B]
    segments: NDArray[np.int64]  # [T]


@dataclass
class _TokenizerConfig:
    mask_token: str


def _without_normalizer(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer | None:
    """A faster copy for printable ASCII, which an uncased BERT's normalizer would only lower."""
    normalizer, added = backend.normalizer, backend.get_added_tokens_decoder().values()
    uncased = isinstance(normalizer, tokenizers.normalizers.BertNormalizer) and normalizer.lowercase
    if not uncased or not all(token.special for token in added):
        return None
    bare = tokenizers.Tokenizer(backend.model)
    bare.pre_tokenizer, bare.post_processor = backend.pre_tokenizer, backend.post_processor
    return bare


class Tokenizer:
    """A BERT-like tokenizer that encodes many texts into one flat array, with each token's characters."""

    def __init__(self, backend: tokenizers.Tokenizer, mask_token: str) -> None:
        self._backend = backend
        self._backend.no_padding()
        self.mask_token = mask_token
        self.mask_id: int = backend.get_vocab()[mask_token]
        self.size: int = backend.get_vocab_size()
        special = [number for number, token in backend.get_added_tokens_decoder().items() if token.special]
        self.ordinary_ids = np.setdiff1d(np.arange(self.size), special)
        self._bare = _without_normalizer(backend)

    @classmethod
    def of_checkpoint(cls, name: str) -> Self:
        with loading(name):
            tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, local_files_only=is_cached(name, _TOKENIZER_FILE, "vocab.txt")
            )
            backend = tokenizer.backend_tokenizer
        if tokenizer.mask_token is None or backend.num_special_tokens_to_add(False) != 2:
            raise InputError(f"{name}: its tokenizer is not like BERT's, with [CLS], [SEP] and [MASK]")
        if backend.get_vocab_size() <= len(tokenizer.all_special_ids):
            raise InputError(f"{name}: holds no tokenizer files")
        return cls(backend, tokenizer.mask_token)

    @classmethod
    def load(cls, folder: Path) -> Self:
        definition = read_text(folder / _TOKENIZER_FILE)
        try:
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{folder / _TOKENIZER_FILE}: {error}") from error
        return cls(backend, read_json(folder / _SETTINGS_FILE, _TokenizerConfig).mask_token)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def spelling(self, token_id: int) -> str:
        return self._backend.decode([token_id], skip_special_tokens=False).strip()

    def save(self, folder: Path) -> None:
        self._backend.no_truncation()
        self._backend.save(str(folder / _TOKENIZER_FILE), pretty=False)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "mask_token": self.mask_token}
        known = self.vocabulary
        settings |= {
            role: token for role, tokens in _ROLES.items() for token in tokens[::-1] if token in known
        }
        settings.setdefault("pad_token", self.mask_token)
        (folder / _SETTINGS_FILE).write_text(json.dumps(settings))

    def encode(self, texts: Sequence[str], max_tokens: int) -> Tokens:
        self._backend.enable_truncation(max_tokens)
        self._backend.encode_special_tokens = True  # "[SEP]" in a caption is only text
        if self._bare:
            self._bare.enable_truncation(max_tokens)
        encodings = [
            self._bare.encode(text.lower())
            if self._bare and text.isascii() and text.isprintable()
            else self._backend.encode(text)
            for text in texts
        ]
        spans = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        return Tokens(
            ids=np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64),
            lengths=np.fromiter(map(len, encodings), np.int64),
            spans=np.fromiter(spans, np.int64).reshape(-1, 2),
        )

    def count_cut(self, texts: Iterable[str], max_tokens: int) -> int:
        """How many of `texts` have more than `max_tokens` tokens."""
        # A token has at least a byte, so short texts need no look.
        long, cut = (text for text in texts if len(text.encode(errors="replace")) + 2 > max_tokens), 0
        while copies := Counter(islice(long, 1024)):
            is_cut = self.encode(list(copies), max_tokens + 1).lengths > max_tokens
            cut += sum(compress(copies.values(), is_cut))
        return cut

    def encode_pairs(self, pairs: Sequence[tuple[Sequence[str], str]], max_tokens: int) -> SentenceTokens:
        """Encode pairs of a context, of one sentence or more, and a last sentence, which makes segment 1.

        [CLS] comes first and [SEP] after every sentence. Too long a pair loses the end of its longer side.
        """
        distinct = list(dict.fromkeys(text for context, last in pairs for text in (*context, last)))
        ids, lengths, _ = self.encode(distinct, max_tokens)
        ends, flat = np.cumsum(lengths).tolist(), ids.tolist()
        closed = {text: flat[end - n + 1 : end] for text, end, n in zip(distinct, ends, lengths, strict=True)}
        start, separator, room = flat[0], flat[-1], max_tokens - 3
        sides = []
        for context, last in pairs:
            first, second = [token for text in context for token in closed[text]][:-1], closed[last][:-1]
            first = first[: max(room - len(second), room - room // 2)]
            sides += [[start, *first, separator], [*second[: room - len(first)], separator]]
        counts = np.fromiter(map(len, sides), np.int64)
        return SentenceTokens(
            ids=np.fromiter(chain.from_iterable(sides), np.int64),
            lengths=counts.reshape(-1, 2).sum(1),
            segments=np.repeat(np.arange(len(sides)) % 2, counts),
        )
