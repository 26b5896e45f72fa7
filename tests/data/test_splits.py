"""Which files of a folder are its training data."""

import datasets
import pytest

from byheart import InputError
from byheart.data.paths import find_files
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading

# The training files, the held-out ones, and those that are neither.
DATASETS = [
    ("train.jsonl", "test.jsonl valid.jsonl", ""),
    ("data/train-00000-of-00001-ab12.parquet", "data/test-00000-of-00001-cd34.parquet", "README.md dataset_infos.json"),
    ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet", ""),
    ("train_gen.jsonl.gz train_sft.jsonl.gz", "test_sft.jsonl.gz", "make.py"),
    ("en/train/0000.parquet", "en/validation/0000.parquet", "LICENSE"),
    ("training_data/Train.csv", "training_data/Dev.csv", ""),
    ("train.bin", "val.bin", "input.txt meta.pkl prepare.py readme.md"),
    ("fineweb_train_000001.bin fineweb_train_000002.bin", "fineweb_val_000000.bin", ""),
    ("wiki.train.raw", "wiki.test.raw wiki.valid.raw", "README"),
    ("train/a.txt train/test.txt", "test/b.txt", ""),
]


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("Some words.")


def listed(folder, *patterns, **options):
    found, skipped = find_files(patterns or [folder], **options)
    names = " ".join(each.path.relative_to(folder).as_posix() for each in found)
    return names, {name[len(str(folder)) + 1 :]: reason for name, reason in skipped.items()}


@pytest.mark.parametrize(("train", "heldout", "rest"), DATASETS)
def test_one_split_is_read_and_every_other_file_is_named(train, heldout, rest, tmp_path):
    fill(tmp_path, f"{train} {heldout} {rest}")
    for pattern in (tmp_path, f"{tmp_path}/**/*"):
        for split, wanted, other in [("train", train, heldout), ("heldout", heldout, train)]:
            names, skipped = listed(tmp_path, pattern, split=split)
            assert (sorted(names.split()), sorted(skipped)) == (wanted.split(), sorted(f"{other} {rest}".split()))
    assert listed(tmp_path, split=None)[1] == {}
    assert listed(tmp_path, *(tmp_path / name for name in f"{train} {heldout}".split()))[1] == {}


@pytest.mark.parametrize(
    "names",
    [
        "README.md story.txt test.txt",
        "README.md story.txt test.txt train.txt",
        "driving-test.txt the-train.txt",
        "README.md test.py tests/test_a.py train.py",
        "README.md a.py b.py c.py configs/test.json configs/train.json",
        "README.md testing/a.md training/b.md",
        "a.jsonl test.jsonl",
        "dev_support_chats.jsonl lab_test_results.jsonl train.jsonl",
        "support-00000-of-00001.parquet train-00000-of-00001.parquet",
        "driving_test.jsonl training_manuals.jsonl",
        "extra.jsonl notes.txt train.jsonl train_val.jsonl",
        "test/cat/a.png train/cat/a.png",
    ],
)
def test_a_folder_without_clear_splits_loses_nothing(names, tmp_path):
    fill(tmp_path, names)
    assert listed(tmp_path) == (names, {})


def test_a_card_beside_nothing_but_records_is_left_out(tmp_path):
    fill(tmp_path, "README.md chats.jsonl")
    assert listed(tmp_path) == ("chats.jsonl", {"README.md": "a dataset's card or metadata"})


def test_held_out_files_are_never_read_even_if_named(tmp_path):
    fill(tmp_path, "a.jsonl b.jsonl kept/c.jsonl d.bin d.idx")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "b.jsonl")
    exclude = [tmp_path / "b.jsonl", tmp_path / "kept", tmp_path / "d.idx"]
    skipped = dict.fromkeys(["b.jsonl", "link.jsonl", "kept/c.jsonl", "d.bin", "d.idx"], "held out")
    assert listed(tmp_path, tmp_path, tmp_path / "b.jsonl", exclude=exclude) == ("a.jsonl", skipped)
    with pytest.raises(InputError, match=r"No file is left to read: .*b\.jsonl is held out"):
        listed(tmp_path, tmp_path / "b.jsonl", exclude=exclude)


def test_the_output_folder_is_left_out_silently(tmp_path):
    fill(tmp_path, "a.jsonl out/.lock")
    assert listed(tmp_path, exclude=tmp_path / "out") == ("a.jsonl", {})
    fill(tmp_path, "out/summary.json")
    (tmp_path / "out/manifest.json").write_text('{"format": "byheart-run"}')
    assert listed(tmp_path, exclude=tmp_path / "out") == ("a.jsonl", {})


def test_a_dataset_dict_gives_one_split_live_or_saved(tmp_path):
    names = ["train", "validation", "unsupervised"]
    live = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [f"In {name}."]}) for name in names})
    live.save_to_disk(tmp_path / "whole")
    for corpus in (live, tmp_path / "whole"):
        for split, read in [("train", ["train", "unsupervised"]), ("heldout", ["validation"])]:
            found = Inputs(corpus, Reading(), split=split)
            assert [each.content[3:-1] for each in found] == read and len(found.skipped) == 3 - len(read)
    del live["train"]
    live.save_to_disk(tmp_path / "rest")
    for corpus in (live, tmp_path / "rest"):
        with pytest.raises(InputError, match=r"has the (parts|splits) .*unsupervised"):
            Inputs(corpus, Reading())
