"""The built-in kinds: recall on Faker's values in all its locales, and matches in ordinary text.

    python benchmarks/kinds.py [--seed 0] [--show KIND] [TEXT.jsonl.gz ...]

Python's standard library is always searched, and so is the field `text` of each file given.
"""

import argparse
import json
import logging
import pkgutil
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import xopen
from faker import Faker

from byheart.lm.pii import KINDS, find_secrets, rules_for

RULES = rules_for(KINDS)
EACH = 40  # values of each locale
NO_CUE = ["It is {}, as I said.", "We have {} on file.", "Please use {} from now on.", "请用{}谢谢"]
SOURCES = {  # the kind, Faker's provider and method, and sentences with a cue
    "email": ("email", "internet", "email", ["Write to {} today.", "From: Ann <{}>"]),
    "phone": (
        "phone",
        "phone_number",
        "phone_number",
        ["Call me on {} tonight.", "Tel.: {}", "Meine Telefonnummer ist {}.", "Mi teléfono es {}.", "电话是{}请回电"],
    ),
    "card": ("card", "credit_card", "credit_card_number", ["My card {} was lost.", "Kreditkarte: {}", "卡号{}已冻结"]),
    "iban": ("iban", "bank", "iban", ["My IBAN is {}.", "Bitte auf das Konto {} überweisen."]),
    "national_id": (
        "national_id",
        "ssn",
        "ssn",
        ["Her national ID is {}.", "SSN: {}", "Mon numéro de sécurité sociale est {}.", "身份证号码是{}。"],
    ),
    "IPv4": ("ip_address", "internet", "ipv4", ["Server {} is down.", "Login from IP {}."]),
    "IPv6": ("ip_address", "internet", "ipv6", ["Server {} is down.", "Login from IP {}."]),
    "password": ("key", "misc", "password", ['db_pass = "{}"', "<password>{}</password>", "My password is {} now."]),
}


def made_up(provider: str, method: str, seed: int) -> Iterator[list[str]]:
    """For each locale that has its own form of the provider."""
    for locale in pkgutil.iter_modules(import_module(f"faker.providers.{provider}").__path__):
        try:
            fake = Faker(locale.name)
            make = getattr(fake, method)
        except AttributeError:  # Faker lacks this locale, or the locale this method
            continue
        fake.seed_instance(f"{seed} {locale.name}")
        yield [make() for _ in range(EACH)]


def is_found(kind: str, sentence: str, value: str) -> bool:
    """As that kind and whole, but for a phone's extension."""
    text = sentence.format(value)
    found = {text[each.start : each.end] for each in find_secrets(text, RULES) if each.kind == kind}
    return value in found or (kind == "phone" and value.split("x")[0].removesuffix("e").strip() in found)


def recall(seed: int, show: str | None) -> None:
    print("| values | locales | number | with a cue | with none |\n|---|---|---|---|---|")
    for name, (kind, provider, method, with_cue) in SOURCES.items():
        locales = list(made_up(provider, method, seed))
        values, shares = [each for locale in locales for each in locale], []
        for sentences in (with_cue, NO_CUE):
            cases = [(sentences[at % len(sentences)], value) for at, value in enumerate(values)]
            missed = [sentence.format(value) for sentence, value in cases if not is_found(kind, sentence, value)]
            shares.append(f"{1 - len(missed) / len(values):.1%}")
            if show in (kind, "all"):
                print(*missed[:: len(missed) // 25 + 1], sep="\n")
        print(f"| {name} | {len(locales)} | {len(values):,} | {' | '.join(shares)} |")


def matches(name: str, texts: list[str], show: str | None) -> None:
    start = time.process_time()
    found = [(text, each) for text in texts for each in find_secrets(text, RULES)]
    seconds, characters = time.process_time() - start, sum(map(len, texts))
    distinct = {(each.kind, text[each.start : each.end]): (text, each) for text, each in found}
    counts = Counter(kind for kind, _ in distinct)
    print(f"\n{name}: {characters:,} characters, {seconds / characters * 1e6:.2f} s of CPU time a million")
    print("distinct matches:", ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items())))
    for (kind, value), (text, each) in sorted(distinct.items()):
        if show in (kind, "all"):
            print(kind, repr(f"{text[max(each.start - 30, 0) : each.start]}«{value}»{text[each.end : each.end + 12]}"))


def standard_library() -> list[str]:
    """Without its tests, which are full of made-up addresses and keys."""
    root, left_out = Path(sysconfig.get_path("stdlib")), {"test", "tests", "idle_test", "site-packages"}
    paths = [each for each in sorted(root.rglob("*.py")) if not left_out & set(each.relative_to(root).parts)]
    return [each.read_text(errors="replace") for each in paths]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", choices=[*KINDS, "all"], help="print the misses and the matches of this kind")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # Faker has one for each value of some locales
    recall(arguments.seed, arguments.show)
    matches("Python's standard library", standard_library(), arguments.show)
    for path in arguments.files:
        with xopen.xopen(path) as lines:
            matches(path.name, [json.loads(line)["text"] for line in lines], arguments.show)
