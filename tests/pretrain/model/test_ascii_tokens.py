import pickle

from hypothesis import given
from hypothesis import strategies as st

PIECES = st.sampled_from(["[SEP]", "[mask]", "Red ", "STAR", "  ", "\t", "\x00", "É", "İ"])
TEXTS = st.lists(PIECES | st.text(st.characters(max_codepoint=127)), max_size=6).map("".join)


@given(st.lists(TEXTS, max_size=4), st.integers(3, 40))
def test_skipping_the_normalizer_changes_no_token_or_span(tokenizer, texts, max_tokens):
    plain = pickle.loads(pickle.dumps(tokenizer))
    assert plain._bare
    plain._bare = None
    for fast, slow in zip(tokenizer.encode(texts, max_tokens), plain.encode(texts, max_tokens), strict=True):
        assert fast.tolist() == slow.tolist()
