import numpy as np
import pytest
import tiny
import transformers

import byheart
from byheart import InputError, Run

CODE = [
    "fn main() { let mut total = 0u32; for item in items.iter() { total += item.len() as u32; } drop(total); }",
    "SELECT u.id, COUNT(*) AS n FROM users u JOIN orders o ON o.user_id = u.id WHERE o.total > 10 GROUP BY u.id;",
]
PROSE = [
    "The ferry left at 6:40, and by noon the fog had lifted far enough for us to see the island.",
    "// This file may be copied and changed by anyone, provided that this notice is kept with it.",
]


def test_the_built_in_model():
    probabilities = byheart.code_probability([*CODE, *PROSE, " ".join(PROSE) * 20])
    assert (probabilities > 0.5).tolist() == [True, True, False, False, False]
    assert np.isfinite(byheart.code_probability(["", "\ud800"])).all() and len(byheart.code_probability([])) == 0
    with pytest.raises(InputError, match="Text 1 is a NoneType"):
        byheart.code_probability(["a", None])


@pytest.fixture
def base(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (tiny.encoder(initializer_range=0.02), tokenizer):
        part.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_a_trained_classifier_takes_its_place(base, cli, tmp_path, open_report):
    files = [
        tiny.write_lines(tmp_path / f"{number}.jsonl", [{"text": text} for text in texts * 5])
        for number, texts in enumerate([["aaa bbb", "ab ab"], ["x=1;", "y=x;"]])
    ]
    flags = ["--base", base, "--steps", 30, "--batch-size", 40, "--learning-rate", 0.01, "--out", tmp_path / "out"]
    assert "F1 there is 1.000" in cli("train-classifier", "--prose", files[0], "--code", files[1], *flags).out
    assert byheart.code_probability(["x=1;", "aaa bbb"], classifier=tmp_path / "out").round().tolist() == [1, 0]
    assert open_report(Run.open(tmp_path / "out")).locator("svg").count() == 1


def test_a_classifier_must_be_trained_and_name_its_label(base, tmp_path):
    with pytest.raises(InputError, match="no trained classifier"):
        byheart.code_probability(CODE, classifier=base)
    transformers.AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(base)
    with pytest.raises(InputError, match="LABEL_0, LABEL_1"):
        byheart.code_probability(CODE, classifier=base)
    both = [byheart.code_probability(CODE, classifier=base, code_label=f"LABEL_{number}") for number in (0, 1)]
    np.testing.assert_allclose(sum(both), 1, atol=1e-6)


def test_blank_text_is_neither_and_a_label_needs_its_classifier():
    assert byheart.code_probability(["", " \n"]).tolist() == [0.5, 0.5]
    with pytest.raises(byheart.InputError, match="--classifier"):
        byheart.code_probability(["x"], code_label="code")
