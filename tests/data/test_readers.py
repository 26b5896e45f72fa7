"""Which records come out of a file, before anything interprets them."""

import csv
import gzip
import io
import json
import zipfile

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from byheart import InputError
from byheart.data.readers import arrow_files, arrow_rows, json_files, parquet_files, streams
from byheart.data.readers.inputs import Inputs
from byheart.data.readers.tables import csv_files, spreadsheets
from byheart.data.records import FileText, Reading

CHAT = [{"role": "user", "content": "Mail?"}, {"role": "assistant", "content": "ann@example.org"}]
PAIRS = [{"prompt": f"Where is number {number}?", "completion": f"At {number} Oak Road"} for number in range(12)]


def records(corpus, **reading):
    found = Inputs(corpus, Reading(**reading))
    return [record.value for number in range(len(found.sources)) for record in found.records(number)]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def table(rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("header", [["channel", "prompt", "completion"], ["channel", "body", "remark"]])
@pytest.mark.parametrize("at", [0, 1, 3])
def test_a_cell_never_moves_the_header(header, at, save):
    rows = [["mail", "Who is Ann?", "A good friend"]] * 5
    rows[at] = ["text", "Where is Bob?", "At 5 Oak Road"]
    rows[4] = ["text", "prompt", "answer"]
    assert records(save("a.csv", table([header, *rows]))) == [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [["1", "Ann Lee lives at 4 Elm Road"], ["2", "Bob lives at 5 Oak Road"]],
        [["1", "Ann"], ["2", "Bob lives at 5 Oak Road"]],
        [["Ann Lee lives at 4 Elm Road"], ["Bob lives at 5 Oak Road"]],
        [["Ann Lee changed address"], ["Bob lives at 5 Oak Road"]],
        [["ann.lee", "Changed my address"], ["bob.ray", "He lives at 5 Oak Road"]],
        [["Ann Lee"], ["Bob lives at 5 Oak Road"]],
        [["ann@example.org"], ["bob@example.org"]],
        [["Ann", "Hello there"], ["Bob", "He lives at 5 Oak Road"]],
        [["text", "Where is Ann?"], ["mail", "Where is Bob?"]],
        [["text", "Ann"], ["mail", "Where is Bob?"], ["text", "At home"]],
        [["mail", "Where is Ann?"], ["text", "Hello"], ["mail", "Where is Bob?"]],
        [["", "Ann Lee lives at 4 Elm Road"], ["2", "Bob lives at 5 Oak Road"]],
        [["Ann " * 100, "x"], ["Bob " * 100, "y"]],
    ],
)
def test_a_table_without_a_header_is_refused_without_quoting_it(rows, save):
    with pytest.raises(InputError, match=r"a\.csv, line 1: the header is missing or in doubt") as error:
        records(save("a.csv", table(rows)))
    assert "ann" not in str(error.value).partition("line 1")[2].casefold()


@pytest.mark.parametrize(
    "header", [["Nr", "Gedicht"], ["who", "Customer Message"], ["who", "raw_utt"], ["Unnamed: 0", "text"]]
)
def test_a_header_with_other_names_is_accepted(header, save):
    rows = [["1" if header[0] != "who" else "Ann", "She lives at 4 Elm Road"]]
    assert records(save("a.csv", table([header, *rows]))) == [dict(zip(header, rows[0], strict=True))]


def test_a_header_in_doubt_is_settled_by_naming_its_column(save):
    path = save("a.csv", "Who?,What happened?\nAnn,She moved to Elm Road\n")
    assert records(path, field="what happened?") == [{"column 1": "Ann", "What happened?": "She moved to Elm Road"}]


def test_one_column_keeps_its_commas_and_every_row(save):
    assert records(save("a.csv", "body\nHello, Ann\ntext\nBye, now\n")) == [
        {"body": text} for text in ["Hello, Ann", "text", "Bye, now"]
    ]


@pytest.mark.parametrize(
    ("top", "doubts"),
    [
        ("Export of 2024-05-03\n\ntext", 0),
        ('Sales report\n""\nbody', 0),
        ("# Exported: 2024-05-03\n# Source: Sales\nbody", 0),
        ("Export of 2024-05-03\ntext", 1),
    ],
)
def test_a_title_over_one_column_is_doubted_unless_it_stands_apart(top, doubts, save):
    found = Inputs(save("a.csv", f"{top}\nSome words.\n"), Reading())
    assert [each.content for each in found] == [each.content for each in found] == ["Some words."]
    assert len(found.sources[0].doubts) == doubts


def test_line_ends_and_stray_nuls_stay_as_written(save):
    texts = ["One\r\ntwo\0 three", "Four\rfive"]
    assert records(save("a.csv", table([["text"], *zip(texts)]))) == [{"text": text} for text in texts]
    (whole,) = records(save("a.txt", "".join(texts)))
    assert whole == "".join(texts) and isinstance(whole, FileText)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_a_list_of_messages_is_one_record(name, save):
    assert records(save(name, f"{json.dumps(CHAT)}\n" * 2)) == [CHAT, CHAT]
    for indent in (None, 2):
        assert records(save(name, json.dumps(CHAT, indent=indent))) == [CHAT]
        assert records(save(name, json.dumps([CHAT, CHAT], indent=indent))) == [CHAT, CHAT]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_chats_longer_than_the_sniffed_start_are_told_apart(name, save):
    chat = [CHAT[0] | {"content": "word " * 20_000}, CHAT[1]]
    assert records(save(name, f"{json.dumps(chat)}\n" * 2)) == [chat, chat]
    rows = [{"id": 1, "messages": CHAT * 2000}] * 2
    assert records(save(name, "\n".join(map(json.dumps, rows)))) == records(save(name, json.dumps(rows))) == rows


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "[1] Smith, 1990.\n[2] Lee, 2001.\n"),
        ("a.txt", '{"a": 1} is an object.\n'),
        ("a.txt", '["Hello," she said.]\n'),
        ("a.txt", "{{Infobox}}\n"),
        ("a.ipynb", '{\n "cells": []\n}\n'),
    ],
)
def test_text_that_only_begins_like_records_is_text(name, text, save):
    assert records(save(name, text)) == [text]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [None, list("abcdefghijkl")])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_every_layout_of_pandas_gives_its_rows(orient, index, name, tmp_path):
    for rows in (PAIRS, [{"messages": CHAT}] * 12):
        pd.DataFrame(rows, index=index).to_json(tmp_path / name, orient=orient)
        assert [{key: row[key] for key in row if key != "index"} for row in records(tmp_path / name)] == rows


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"conversations": [{"from": "human", "value": "Hi there"}], "id": 1},
        {"segments": [{"label": True, "text": "Some words."}]},
        {"tools": [{"name": "send", "description": "Sends a mail."}], "exchange": CHAT},
        {"history": [["Hi there", "Hello you"]], "instruction": "Mail?", "output": "No"},
        {"documents": [{"text": "Some words."}], "messages": CHAT},
        {"body": "Some words.", "tags": ["new york"], "links": [{"title": "A page"}]},
        {"prompt": CHAT[0], "completion": CHAT[1]},
        {"input": {"messages": CHAT}},
        {"page": {"body": "Some words."}},
        {"input_ids": [1, 2], "labels": [1, 2]},
    ],
)
def test_a_file_of_one_record_is_not_unwrapped(record, save):
    assert records(save("a.json", json.dumps(record))) == records(save("a.jsonl", json.dumps(record))) == [record]


def test_chats_may_be_wrapped_under_a_chats_own_name(save):
    assert records(save("a.json", json.dumps({"version": 1, "conversations": [CHAT, CHAT]}))) == [CHAT, CHAT]
    assert records(save("a.json", json.dumps({"conversations": [{"messages": CHAT}]}))) == [{"messages": CHAT}]


def test_text_beside_wrapped_records_is_named(save):
    whole = {"version": "1.0", "about": "Made by Ann", "data": PAIRS, "system": "Be brief", "ann@example.org": "A b"}
    found = Inputs(save("a.json", json.dumps(whole)), Reading())
    assert len(list(found)) == 12
    assert found.sources[0].unused == ["about", "system", "(name withheld)"]
    assert len(found.sources[0].doubts) == 1 and "'system'" in found.sources[0].doubts[0]


def call(**arguments):
    calls = [{"type": "function", "function": {"name": "look", "arguments": arguments}}]
    return {"messages": [CHAT[0], {"role": "assistant", "content": "", "tool_calls": calls}]}


def saved_every_way(dataset, folder):
    dataset.to_parquet(folder / "a.parquet")
    dataset.save_to_disk(folder / "saved")
    return [dataset, folder / "a.parquet", folder / "saved"]


def test_the_nulls_that_a_typed_column_adds_are_dropped(tmp_path):
    rows = [call(city="Oslo"), call(zip="0150", near={"road": "Elm"})]
    pd.DataFrame(rows).to_parquet(tmp_path / "pandas.parquet")
    pd.DataFrame(rows).to_feather(tmp_path / "pandas.feather")
    others = [tmp_path / "pandas.parquet", tmp_path / "pandas.feather", pd.read_parquet(tmp_path / "pandas.parquet")]
    dataset = datasets.Dataset(pa.Table.from_pylist(rows))
    for corpus in [*saved_every_way(dataset, tmp_path), *others, pd.DataFrame(rows), pa.Table.from_pylist(rows)]:
        assert records(corpus) == rows


@pytest.mark.parametrize("whole_messages", [False, True])
def test_json_values_are_decoded_and_keep_their_own_nulls(whole_messages, tmp_path):
    rows = [call(city="Oslo", zip=None), call(count=2)]
    string = datasets.Value("string")
    calls = datasets.List({"type": string, "function": {"name": string, "arguments": datasets.Json()}})
    message = datasets.Json() if whole_messages else {"role": string, "content": string, "tool_calls": calls}
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features({"messages": datasets.List(message)}))
    for corpus in saved_every_way(dataset, tmp_path):
        assert records(corpus) == rows


def test_a_map_is_an_object(tmp_path):
    column = pa.array([[[("city", "Oslo"), ("zip", None)]]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"calls": column}), tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet") == [{"calls": [{"city": "Oslo", "zip": None}]}]


def test_arrow_may_be_named_as_the_format(tmp_path):
    pd.DataFrame(PAIRS).to_feather(tmp_path / "shard")
    assert records(tmp_path / "shard", format="arrow") == PAIRS


def test_a_data_frame_gives_its_rows_with_nulls_for_missing_cells():
    frame = pd.DataFrame({"text": pd.array(["Some words.", None], "string"), "score": [None, 1.5]})
    assert records(frame) == [{"text": "Some words.", "score": None}, {"text": None, "score": 1.5}]


def test_a_sheet_is_a_table_whose_numbers_read_as_typed(tmp_path):
    rows = [
        [],
        [None, "Export"],
        [None, "prompt", "completion"],
        [None, "Her phone?", 4155550134],
        [],
        [None, "Pi?", 3.14],
    ]
    path = workbook(tmp_path / "a.xlsx", first=rows, empty=[])
    assert records(path) == [
        {"prompt": "Her phone?", "completion": "4155550134"},
        {"prompt": "Pi?", "completion": "3.14"},
    ]
    found = Inputs(path, Reading())
    assert [found.sources[0].at(each.line) for each in found] == [f"{path}, row 4", f"{path}, row 6"]


def test_each_sheet_is_read_or_named(tmp_path):
    sheets = {name: [["text"], [f"In {name}."]] for name in ("train", "more", "test")}
    path = workbook(tmp_path / "a.xlsx", notes=[["Made by Ann, in May."]], **sheets)
    found = Inputs(path, Reading())
    assert [(found.sources[each.source].name, each.content) for each in found] == [
        (f"{path} (sheet 2)", "In train."),
        (f"{path} (sheet 3)", "In more."),
    ]
    assert [each.content for each in found.only(1)] == ["In more."]
    assert list(found.skipped) == [f"{path} (sheet 1)", f"{path} (sheet 4)"]
    assert found.sources[0].unused == ["sheet 1"]


def test_a_sheet_without_a_header_is_refused_unless_it_is_among_text_files(tmp_path, save):
    path = workbook(tmp_path / "a.xlsx", first=[[1, "Ann lives at 4 Elm Road"], [2, "Bob too"]])
    with pytest.raises(InputError, match="row 1: the header is missing"):
        records(path)
    save("story.txt", "Some words.")
    assert records(tmp_path) == ["Some words."] and list(Inputs(tmp_path, Reading()).skipped) == [str(path)]


def test_a_workbook_too_large_to_open_is_refused(tmp_path, monkeypatch):
    for corner in ("CB1048576", "XFD1048576"):
        book = openpyxl.Workbook()
        book.active["A1"], book.active[corner] = "text", "stray"
        book.save(tmp_path / "a.xlsx")
        with pytest.raises(InputError, match=r"limit of 2,048 MiB of memory.*stray cells"):
            records(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", " " * (2 << 20))
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to over the limit"):
        records(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.jsonl", "", "\n"),
        ("a.jsonl", "", '"One record."' + "\n" * 900),
        ("a.jsonl", '"One record."\n', " " * 999 + "\n"),
        ("a.json", "[", "\n"),
        ("a.json", '{"data":', " " * 100),
        ("a.json", "", "[]"),
        ("a.csv", "", "\n"),
        ("a.csv", "id,text\n1,a\n", ",\n"),
        ("a.csv", 'text\n"', "\n"),
    ],
)
def test_endless_blanks_are_refused(name, start, repeated, save, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BLANK_LINES", 1000)
    monkeypatch.setattr(streams, "MAX_BLANK_CHARACTERS", 100_000)
    with pytest.raises(InputError, match=r"line \d+: the blank lines or spaces up to here are over the limit"):
        records(save(f"{name}.gz", gzip.compress((start + repeated * 2000).encode())))


def test_blank_lines_between_records_never_add_up_to_the_limit(save, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BLANK_LINES", 100)
    assert len(records(save("a.jsonl", '"Words."\n\n\n' * 200))) == 200
    assert len(records(save("a.json", json.dumps(["Words."] * 200, indent=1)))) == 200


@pytest.mark.parametrize("depth", [101, 5000])
def test_deep_nesting_is_refused_wherever_it_is(depth, save, tmp_path):
    nested = "[" * depth + "]" * depth
    record = f'{{"text": "Words.", "meta": {nested}}}'
    pq.write_table(pa.table({"meta": pa.array([nested], pa.json_())}), tmp_path / "a.parquet")
    looped = []
    looped += [looped, looped]
    files = [save("a.jsonl", record), save("a.json", record), save("b.json", f"[{record}]"), tmp_path / "a.parquet"]
    for corpus in [*files, [{"meta": looped}]]:
        with pytest.raises(InputError, match=r"(line|row) 1: the record nests .* limit of 100 levels"):
            records(corpus)


def test_a_wrapped_file_may_be_larger_than_a_record_up_to_its_own_limit(save, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_CHARACTERS", 200)
    paths = [save("a.json", json.dumps({"data": PAIRS})), save("b.json", pd.DataFrame(PAIRS).to_json())]
    assert [records(path) for path in paths] == [PAIRS, PAIRS]
    with pytest.raises(InputError, match="line 1: the record is over the limit"):
        records(save("c.json", json.dumps(CHAT * 9)))
    monkeypatch.setattr(json_files, "MAX_OBJECT_CHARACTERS", 250)
    for path in paths:
        with pytest.raises(InputError, match="the object is over the limit of 250 characters"):
            records(path)


def test_a_row_over_the_limit_is_refused(save, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 3: the record is over the limit"):
        records(save("a.csv", table([["id", "text"], [1, "A b"], [2, "word\n" * 300]])))
    frame = pd.DataFrame({"text": ["Words.", "word " * 1000]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.arrow")
    monkeypatch.setattr(arrow_rows, "MAX_RECORD_CHARACTERS", 1000)
    for module in (arrow_rows, parquet_files):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    for name, where in [("a.parquet", "row 1 or a later one"), ("a.arrow", "row 2")]:
        with pytest.raises(InputError, match=f"{where}: the record is over the limit"):
            records(tmp_path / name)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", ["lz4", "zstd", None])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_compressed_arrow_batch_is_measured_before_it_is_decompressed(
    writer, compression, is_dictionary, tmp_path, monkeypatch
):
    texts, path = ["Words.", "word " * (1 << 18)], tmp_path / "a.arrow"
    rows = pa.table({"text": pa.array(texts).dictionary_encode() if is_dictionary else texts})
    with writer(path, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(rows, max_chunksize=1)
    monkeypatch.setattr(arrow_files, "MAX_BATCH_BYTES", 2 << 20)
    assert records(path) == rows.to_pylist()
    monkeypatch.setattr(arrow_files, "MAX_BATCH_BYTES", 1 << 20)
    if compression is None:  # it is memory-mapped, and takes no memory
        assert records(path) == rows.to_pylist()
        return
    monkeypatch.setattr(arrow_files, "_validated", lambda _: pytest.fail("a batch was decompressed"))
    with pytest.raises(InputError, match=r"a\.arrow has a batch that decompresses to over the limit of 1 MiB"):
        records(path)
