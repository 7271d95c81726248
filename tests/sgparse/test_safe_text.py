import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from sgparse.safe_text import printable, without_surrogates


def test_escapes_are_spelled_out_and_letters_kept():
    assert printable("\x1b[2Jcafé\r\x9b\u202e 🐈\ud83d\tx\n") == "\\x1b[2Jcafé\\r\\x9b\\u202e 🐈\\ud83d\tx\n"
    assert without_surrogates("café 🐈\ud83d") == "café 🐈?"


@given(st.text(st.characters(categories=["Cc", "Cs", "L"])))
def test_no_control_character_or_surrogate_is_left(text):
    assert {c for c in printable(text) if unicodedata.category(c) in ("Cc", "Cs")} <= {"\t", "\n"}
