import pytest

from byheart import InputError, detect_template
from byheart.lm.repetition import is_repeating


@pytest.mark.parametrize(
    "text",
    [
        " ".join(map(str, range(17, 40))),
        "As the table of contents shows: " + "".join(f"Chapter {n}\n" for n in range(3, 20)),
        ", ".join(map(hex, range(0x98, 0xB0))),
        " ".join(f"{n:02x}" for n in range(0x08, 0x24)),
        " ".join(f"{n / 4:.2f}" for n in range(20)),
        ", ".join(map(str, range(-12, 12, 2))),
        " ".join(map(str, range(99, 30, -3))),
        " ".join(f"({letter})" for letter in "abcdefghijklmn"),
        "I. II. III. IV. V. VI. VII. VIII. IX. X. XI. XII.",
        "Jan, Feb, Mar, Apr, May, Jun, Jul, Aug, Sep",
        "".join(f"x[{n}] = y[{2 * n}];\n" for n in range(8)),
    ],
)
def test_counting(text):
    assert detect_template(text) == "incrementing"


@pytest.mark.parametrize(
    "text",
    [
        "Go team! " * 12,
        "He kept on saying: " + "no, never, " * 12,
        "ab" * 40,
        "-" * 70,
        " " * 60,
        "0, " * 30,
        "好的" * 20,
    ],
)
def test_repeating(text):
    assert detect_template(text) == "repeating"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a",
        "The committee met on 3 May 2019 and agreed to raise the fee by 4 per cent from the next year on.",
        "def area(radius):\n" + " " * 60 + "return math.pi * radius**2",
        "83, 12, 907, 44, 5, 61, 238, 19, 770, 3, 58, 121",
        "It ends with 1 2 3 4, but most of this sentence is ordinary prose that follows no pattern at all.",
        "² ½ ٣ - -x 0x 0b 1. .5 " + "9" * 9 + "1e999",
    ],
)
def test_no_template(text):
    assert detect_template(text) is None


def test_token_ids_can_repeat_too():
    assert is_repeating([4, 70000, 9] * 10) and not is_repeating(range(30))


def test_only_a_string_is_taken():
    with pytest.raises(InputError, match="one string, not list"):
        detect_template(["1 2 3"])
