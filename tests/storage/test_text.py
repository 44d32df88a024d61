import pytest

from streamtrain.storage.text import decode

WESTERN = ["µ", "°", "é", "\xa0", "€", "ÉÈÀ", "¿½", "\x1b[0m", "\x07é", "é\0"]
OTHERS = ["力", "関節角度", "😀", "Δθ", "\u2212"]
# Detection by statistics goes wrong on short texts, and can miss a character that comes late.
TEXTS = ["{}", "{},b\n1,2\n", "%{}", "epochs: 3  # {}\n", "# coding: latin1\n{}", "0.5,1\n" * 20_000 + "{}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_one_unusual_character_is_read_back(encoding):
    for character in WESTERN if encoding == "cp1252" else WESTERN + OTHERS:
        for text in TEXTS:
            assert decode(text.format(character).encode(encoding)) == text.format(character)


def test_empty_data_is_empty_text():
    assert decode(b"") == ""


def test_binary_data_is_rejected():
    with pytest.raises(ValueError, match="not text"):
        decode(bytes(range(256)))
