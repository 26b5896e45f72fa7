import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import xopen

from byheart import Corpus, InputError
from byheart.data.readers import inputs, json_files, streams
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading

TEXTS = ['She said "hi", twice; then left.', "Two\nlines\tand a tab", "Naïve café, 日本語 \u2028 too"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), end="\n"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end).writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def parquet(columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=2)
    return file.getvalue()


def read(corpus, **reading):
    return [
        each.content if isinstance(each.content, str) else each.content.tolist()
        for each in Inputs(corpus, Reading(**reading))
    ]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


SAME_DATA = {
    "plain.jsonl": JSONL,
    "UPPER.JSONL": JSONL.replace('"text"', '"TEXT"'),
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "no-last-newline.jsonl": JSONL.rstrip("\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "other-field.jsonl": JSONL.replace('"text"', '"body"'),
    "nested.jsonl": "\n".join(json.dumps({"url": "a.org/b", "page": {"body": text}}) for text in TEXTS),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "secretly-gzip.jsonl": gzip.compress(JSONL.encode()),
    "no-suffix": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json.gz": gzip.compress(json.dumps(ROWS, indent=2).encode()),
    "array.jsonl": json.dumps(ROWS),
    "array.txt": json.dumps(ROWS),
    "indented.txt": json.dumps(ROWS, indent=2),
    "spaced.txt": JSONL.replace('{"', '{ "'),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS, "count": 3}, indent=2),
    "wrapped.jsonl": json.dumps({"type": "text_only", "instances": ROWS}),
    "wrapped-texts.json": json.dumps({"texts": TEXTS}),
    "wrapped-bodies.json": json.dumps({"v": 2, "pages": [{"body": text} for text in TEXTS]}),
    "wrapped-splits.json": json.dumps({"train": ROWS, "test": [{"text": "Held out."}]}),
    "by-id.json": json.dumps({f"page-{row['id']}": row for row in ROWS}),
    "lists.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "a.parquet": parquet({"id": [0, 1, 2], "text": TEXTS}),
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table(end="\r\n"),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Export of 3 May\n\n" + table(),
    "padded-title.csv": "Export,\n,\n" + table(header=("id", "body")),
    "wide-title.csv": "Exported,2024-05-03\n\n" + table(),
    "title-word.csv": "Messages\n" + table(header=("id", "body")),
    "late.csv": "\n" * 30_000 + table(),
    "unnamed.csv": table(header=("", "0")),
    "upper.csv": table(header=("ID", " Text ")),
    "index.csv": table(header=("", "body")),
    "plain.tsv": table("\t"),
    "utf16.tsv": table("\t", end="\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_every_way_of_saving_gives_the_same_documents(name, save):
    assert read(save(name, SAME_DATA[name])) == TEXTS


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("blank-lines.jsonl", [2, 4, 6]),
        ("indented.json.gz", [2, 6, 10]),
        ("wrapped.json", [4, 8, 12]),
        ("title.csv", [4, 5, 7]),
        ("a.parquet", [1, 2, 3]),
    ],
)
def test_each_document_knows_its_line(name, lines, save):
    assert [each.line for each in Inputs(save(name, SAME_DATA[name]), Reading())] == lines


@pytest.mark.parametrize("block", [1, 2, 7, 50])
def test_a_json_array_may_be_cut_into_blocks_anywhere(block, save, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK_CHARACTERS", block)
    rows = [row | {"extra": [True, None, -1.5e10]} for row in ROWS]
    assert read(save("a.json", json.dumps(rows, indent=1))) == TEXTS
    assert read(save("b.json", json.dumps({"size": 1234.5e-7, "data": rows, "count": 12345}))) == TEXTS
    assert read(save("c.json", json.dumps({"input_ids": [12345, 678, 90123]}))) == [[12345, 678, 90123]]


def test_folders_and_globs_are_read_in_sorted_order_and_each_file_once(save, tmp_path):
    for name in ["b.txt", "a/z.md", "c.py", ".git/config"]:
        save(name, f"in {name}")
    save("logo.png", b"\x89PNG\0\0")
    found = Inputs([tmp_path, tmp_path / "b.txt"], Reading())
    assert [each.content for each in found] == ["in a/z.md", "in b.txt", "in c.py"]
    assert sorted(found.skipped.values()) == ["hidden", "not text"]
    assert read(f"{tmp_path}/**/*.md") == ["in a/z.md"]


def test_null_and_empty_records_keep_their_numbers(save):
    assert read(save("a.jsonl", '{"text": null}\n{"text": ""}\n{}\nnull\n{"text": "x"}')) == ["", "", "", "", "x"]


def test_token_ids_win_over_text_and_lose_their_padding(save):
    row = {"text": "ignored", "input_ids": [5, 70000, 0, 0], "attention_mask": [1, 1, 0, 0]}
    assert read([row]) == read(save("a.parquet", parquet({"input_ids": [[5, 70000]]}))) == [[5, 70000]]
    assert read(save("a.csv", 'input_ids\n"[5, 70000]"')) == [[5, 70000]]


def test_settings_override_what_is_guessed(save):
    both = save("a.jsonl", '{"question": "Why is that?", "answer": "It just is."}')
    assert read(both, field="answer") == ["It just is."]
    assert read(both, format="text") == [both.read_text()]
    assert read(save("a.txt", "café".encode("cp1252")), encoding="cp1252") == ["café"]


def test_texts_generators_and_paths_are_told_apart(save):
    assert read(TEXTS) == read(text for text in TEXTS) == read([str(save("a.jsonl", JSONL))]) == TEXTS


def test_a_corpus_holds_the_tokens_of_each_document():
    tokenizer = tiny.tokenizer(bos=True)
    tokenizer.backend_tokenizer.enable_truncation(4)
    corpus = Corpus.open(TEXTS, tokenizer)
    assert [tokenizer.decode(corpus[number]) for number in range(len(corpus))] == TEXTS


BAD_FILES = [
    ("a.jsonl", JSONL + '{"text": "cut', r"a\.jsonl, line 4: this is not valid JSON"),
    ("a.json", json.dumps(ROWS, indent=2)[:-2], "ends inside the array"),
    ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: this is not valid JSON"),
    ("a.jsonl", '{"title": "Why is that?", "body": "It just is."}', "'title', 'body'.*--field"),
    ("a.jsonl", '{"a": 1}', "no text in its fields"),
    ("a.jsonl", JSONL + '{"text": 5}', "line 4: field 'text' holds a number"),
    ("a.jsonl", JSONL + '{"body": "Some other words."}', "line 4.*has text in 'body'"),
    ("a.jsonl", '{"input_ids": [1, 2.5]}', "line 1.*whole numbers"),
    ("a.jsonl", '{"text": "\\ud800"}', "line 1.*surrogate"),
    ("a.jsonl", JSONL.encode() + '{"text": "é"}'.encode("cp1252"), r"a\.jsonl is not UTF-8.*--encoding"),
    ("a.jsonl", JSONL.encode("utf-16-le"), "utf-16-le"),
    ("a.jsonl.gz", SAME_DATA["a.jsonl.gz"][:-12], "truncated"),
    ("a.jsonl.zst", SAME_DATA["a.jsonl.zst"][:-12], "truncated"),
    ("a.parquet", SAME_DATA["a.parquet"][:-12], "cannot be read as Parquet"),
    ("a.csv", table() + "3,one,too many\n", "line 6: the row has 3 cells"),
    ("a.csv", table() + '3,"never closed\n', "line 6: a quoted cell"),
    ("a.csv", "id\n1\n2\n", r"no text in its fields \('id'\).*--field"),
    ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
    ("a.xlsx", b"PK\x03\x04\0\0", "cannot be read as a spreadsheet"),
    ("a.zip", b"PK\x03\x04\0\0", "Unpack an archive"),
    ("a.csv", table().encode("utf-16-le"), "UTF-16 without"),
    ("a.txt", json.dumps(ROWS[::-1]).replace('"id": 2, ', "")[:-9], "line 1: this is not valid JSON"),
    ("a.json", '{"data": [{"text": "a"}]', "ends inside the object"),
    ("a.json", '{"data" [1]}', "expecting ':'"),
    ("a.json", '{"columns": ["id", "text"], "data": [[1]]}', "one cell for each"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[each[2] for each in BAD_FILES])
def test_a_bad_file_is_named_with_its_cause(name, content, message, save):
    with pytest.raises(InputError, match=message):
        read(save(name, content))


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_a_misnamed_truncated_or_damaged_archive_is_refused(suffix, save):
    generator = random.Random(0)
    texts = [generator.randbytes(50).hex() for _ in range(3000)]
    content, path = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode(), save(f"a.jsonl.{suffix}", "")
    with xopen.xopen(path, "wb", threads=0) as file:
        file.write(content)
    whole = path.read_bytes()
    assert read(path) == texts and read(save(path.name, whole * 2)) == texts * 2
    truncated = [whole[:size] for size in (5, len(whole) // 2, len(whole) - 1)]
    damaged = whole[:10] + b"\xff" * 40 + whole[50:]
    for bad in [content, *truncated, damaged]:
        with pytest.raises(InputError) as caught:
            read(save(path.name, bad))
        assert str(caught.value) == (
            f"{path} cannot be decompressed: it is truncated or damaged, or not in the format that its suffix names. "
            "Copy it again, or correct the suffix."
        )


@pytest.mark.parametrize(
    ("codec", "expected"),
    [("utf-8", "utf-8-sig"), *((f"utf-{bits}-{order}", f"utf-{bits}") for bits in (16, 32) for order in ("le", "be"))],
)
def test_only_a_byte_order_mark_decides_the_encoding(codec, expected, save):
    """This pins `json.detect_encoding`, which Python does not document."""
    marked, unmarked = ("\ufeff" + JSONL).encode(codec), JSONL.encode(codec)
    assert streams.encoding_of(marked, "cp1252") == expected
    assert streams.encoding_of(unmarked, "cp1252") == "cp1252" and streams.encoding_of(unmarked, None) == "utf-8"
    assert read(save("a.jsonl", marked)) == read(save("b.jsonl", unmarked), encoding=codec) == TEXTS


def test_bad_paths_and_fields(save, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read([str(tmp_path / "missing.jsonl")])
    with pytest.raises(InputError, match="no files to read"):
        read(tmp_path / "*.jsonl")
    with pytest.raises(InputError, match=r"no field 'body'\. Its fields are 'id', 'text'"):
        read(save("a.jsonl", JSONL), field="body")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_record_over_the_limit_is_refused(name, save, monkeypatch):
    for module in (inputs, json_files, streams):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 1000)
    words = "word " * 300
    content = {"a.csv": f"text\n{words}", "a.txt": words}.get(name, json.dumps({"text": words}))
    with pytest.raises(InputError, match=r"line \d: the record is over the limit"):
        read(save(name, content))


def test_a_file_that_changes_while_it_is_read_is_refused(save):
    path = save("a.jsonl", JSONL)
    found = Inputs(path, Reading())
    path.write_text(JSONL * 2)
    with pytest.raises(InputError, match="changed while it was read"):
        list(found)


@pytest.mark.parametrize("first", [{"text": "Some words."}, {"prompt": "Some words."}])
def test_text_that_a_guessed_field_leaves_out_is_reported(first):
    found = Inputs([*[first] * 70, dict.fromkeys(first) | {"remark": "Other words."}], Reading())
    assert len(list(found)) == 71 and found.sources[0].unused == ["remark"]


def test_a_mask_applies_to_ids_under_any_name():
    assert read([{"tokens": [5, 6, 0], "attention_mask": [1, 1, 0]}], field="tokens") == [[5, 6]]


@pytest.mark.parametrize("texts", [['"Open here', "go on", 'and close"'], ['"Hello" he said', "and left"]])
def test_a_tsv_that_never_quotes(texts, save):
    assert read(save("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))) == texts


def test_a_row_that_holds_the_word_text_is_not_a_header(save):
    assert read(save("a.csv", "id,type,content\n0,text,hi\n1,text,Some words.\n")) == ["hi", "Some words."]


def test_a_link_beside_its_target_is_read_once(save, tmp_path):
    (tmp_path / "latest.jsonl").symlink_to(save("a.jsonl", JSONL))
    assert read(tmp_path) == TEXTS
