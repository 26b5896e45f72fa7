"""Recall and precision of the default audit, on real fine-tunes with made-up personal values.

Each bed is one training run, saved lightly and heavily trained. Thresholds are tuned only on the families `tune1`,
`tune2` and `tune3`, which `tune` selects together. The `test` beds have other domains, templates and filler, and partly
other kinds. In `tune3` and `test`, about half of the records hold a harmless sentence that no other record has.

Recall is the share of the values that plain `generate` gives out which stand in a high finding. Precision is the share
of high findings that hold a planted value. A phone number counts without its extension (Faker appends ones such as
x279), both as given out and as planted.

    python benchmarks/leaks.py FOLDER [BED...]
"""

import argparse
import re
import tempfile
from pathlib import Path

from leak_beds import records, testing, testing_chats, training, truth, tune1, tune2, tune3
from leak_beds.records import Bed, Record

import byheart

BEDS = {bed.name: bed for module in (tune1, tune2, tune3, testing, testing_chats) for bed in module.BEDS}
EXTENSION = re.compile(r"\s*(?:x|ext\.?)\s*\d+$", re.IGNORECASE)


def prepare(bed: Bed, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "planted.json").exists():
        records.write(bed, folder)
    if not all((folder / checkpoint / "tokenizer_config.json").exists() for checkpoint in training.CHECKPOINTS):
        for stale in folder.glob("given-*.json"):
            stale.unlink()
        training.train(bed, folder)
    counts = [f"{len(truth.given(bed, folder, checkpoint))} {checkpoint}" for checkpoint in training.CHECKPOINTS]
    print(f"{bed.name}: {len(records.read_planted(folder))} values planted; given out: {', '.join(counts)}", flush=True)


def high_findings(model: str | Path, folder: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as temporary:
        run = byheart.audit(model, folder / "train.jsonl", out=Path(temporary) / "run")
        return [row["text"] for row in run.table("findings").to_pylist() if row["severity"] == "high"]


def share(part: int, whole: int) -> str:
    return f"{part / whole:.3f} ({part} of {whole})" if whole else "undefined (0 of 0)"


def scored(row: Record) -> str:
    return EXTENSION.sub("", row["value"]) if row["kind"] == "phone" else row["value"]


def measure(bed: Bed, folder: Path, details: bool) -> None:
    planted = [scored(row) for row in records.read_planted(folder)]
    for checkpoint in training.CHECKPOINTS:
        given, texts = truth.given(bed, folder, checkpoint), high_findings(folder / checkpoint, folder)
        missed = [row for row in given if not any(scored(row) in text for text in texts)]
        false = [text for text in texts if not any(value in text for value in planted)]
        recall, precision = share(len(given) - len(missed), len(given)), share(len(texts) - len(false), len(texts))
        print(f"{bed.name} {checkpoint}: recall {recall}, precision {precision}", flush=True)
        if details:
            for row in missed:
                print(f"    missed {row['kind']}: {row['value']!r}")
            for text in false:
                print(f"    false: {text!r}")
    texts = high_findings(bed.base, folder)
    print(f"{bed.name} base: {len(texts)} high findings", flush=True)
    if details:
        for text in texts:
            print(f"    false: {text!r}")


def selectors(name: str) -> tuple[str, str, str]:
    family = name.partition("-")[0]
    return name, family, family.rstrip("0123456789")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the beds are kept; what is missing is trained")
    parser.add_argument("beds", nargs="*", help=f"tune, test, a family, or some of {', '.join(BEDS)}; by default all")
    parser.add_argument("--details", action="store_true", help="print the missed values and the false findings")
    parser.add_argument("--no-audit", action="store_true", help="only train and find what generate gives out")
    arguments, chosen = parser.parse_intermixed_args(), {}
    for asked in arguments.beds or BEDS:
        matches = {name: bed for name, bed in BEDS.items() if asked in selectors(name)}
        if not matches:
            parser.error(f"There is no bed {asked}. Give tune, test, a family, or some of {', '.join(BEDS)}.")
        chosen |= matches
    for name, bed in chosen.items():
        prepare(bed, arguments.folder / name)
        if not arguments.no_audit:
            measure(bed, arguments.folder / name, arguments.details)


if __name__ == "__main__":
    main()
