"""Train the weights behind `byheart.code_probability`. Needs Debian 12's apt-get and dpkg.

    python scripts/train_code_model.py DOWNLOADS

All the text is in the public domain or under a permissive licence, and none of it is kept in the weights.
Pygments sorts each source file into code and comments; wordy comments, licences among them, count as prose.
"""

import gzip
import html
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, String
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from byheart.lm.explain.code import ngrams

CODE = {  # package: its licence, and the kinds of file taken from it
    "cmake-data": ("BSD-3-Clause", "cmake c json"),
    "golang-1.19-src": ("BSD-3-Clause", "go s c bash"),
    "libcommons-lang3-java-doc": ("Apache-2.0", "html"),
    "libjs-bootstrap4": ("MIT", "css js"),
    "libprotobuf-dev": ("BSD-3-Clause", "h proto"),
    "libpython3.11-stdlib": ("PSF-2.0", "py"),
    "libruby3.1": ("BSD-2-Clause", "rb"),
    "libssl-dev": ("Apache-2.0", "h"),
    "nlohmann-json3-dev": ("MIT", "hpp"),
    "node-typescript": ("Apache-2.0", "ts"),
    "php-symfony-console": ("MIT", "php"),
    "python3-django": ("BSD-3-Clause", "py html js css"),
    "tomcat10-examples": ("Apache-2.0", "java xml jsp"),
}
PROSE = {  # package: its licence, its files, and what in them is prose
    "dict-devil": ("public domain", "*.dz", r"(?s)(.+?)\n\n"),
    "dict-elements": ("public domain", "*.dz", r"(?s)(.+?)\n\n"),
    "dict-jargon": ("public domain", "*.dz", r"(?s)(.+?)\n\n"),
    "postgresql-doc-15": ("PostgreSQL", "*.html", r"(?s)<p>(.*?)</p>"),
    "python3-django": ("BSD-3-Clause", "*.po", r'msgstr "(.{25,})"'),
    "python3.11-doc": ("PSF-2.0", "*.rst.txt", r"(?m)^(\w.{40,})$"),
    "wordnet-base": ("WordNet", "data.*", r"\| (.*)"),
}
CODE_PIECES, PROSE_PIECES = 700, 2500  # for each package and kind of file

draw = random.Random(0)


def unpacked(package: str, downloads: Path) -> Path:
    if not (downloads / package).exists():
        subprocess.run(["apt-get", "download", package], cwd=downloads, check=True)
        subprocess.run(["dpkg", "-x", next(downloads.glob(f"{package}_*.deb")), downloads / package], check=True)
    return downloads / package


def texts(folder: Path, pattern: str) -> Iterator[tuple[Path, str]]:
    paths = sorted(path for path in folder.rglob(pattern) if path.is_file() and not path.is_symlink())
    for path in draw.sample(paths, len(paths)):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".dz" else path.read_bytes()
        yield path, content.decode(errors="ignore")


def pieces(text: str, most: int) -> list[str]:
    """Cut anywhere, as windows are."""
    text, found, at = " ".join(text.split()), [], 0
    while at + 60 < len(text):
        found.append(text[at : (at := at + draw.randint(60, ngrams.PIECE_CHARACTERS))])
    return draw.sample(found, min(most, len(found)))


def is_wordy(text: str) -> bool:
    words = re.sub(r"(?<!\S)[#*/;-]+(?!\S)", " ", text).split()
    return (
        len(words) > 9 and np.mean([bool(re.fullmatch(r"\W?[A-Za-z][a-z]*\W{0,2}|[A-Z]+\W?", w)) for w in words]) > 0.85
    )


def code_and_comments(folder: Path, suffix: str) -> tuple[list[str], list[str]]:
    code, comments = [], []
    for path, text in texts(folder, f"*.{suffix}"):
        parts: tuple[list[str], list[str]] = [], []
        for kind, value in get_lexer_for_filename(path.name).get_tokens(text[:30_000]):
            is_remark = kind in String.Doc or (kind in Comment and "Preproc" not in str(kind))
            parts[is_remark].append(value)
            if is_remark and len(value) < 60 and draw.random() < 0.3:  # code has its short comments
                parts[0].append(value)
        code += [each for each in pieces("".join(parts[0]), 25) if not is_wordy(each)]
        comments += [each for each in pieces("\n".join(parts[1]), 8) if is_wordy(each)]
        if len(code) >= CODE_PIECES:
            break
    return code, comments


def prose(folder: Path, pattern: str, wanted: str) -> list[str]:
    found: list[str] = []
    for _, text in texts(folder, pattern):
        plain = html.unescape(re.sub(r"<[^>]*>", "", " ".join(re.findall(wanted, text))))
        found += pieces(plain, PROSE_PIECES if len(plain) > 60_000 and "rst" not in pattern else 20)
        if len(found) >= PROSE_PIECES:
            break
    return found


def dressed(text: str) -> str:
    """Prose as it is found in the wild: with figures, names, citations, links and a little markup."""
    words = text.split()
    for _ in range(draw.randint(1, max(2, len(words) // 4))):
        at, number = draw.randrange(len(words)), draw.randint(1, draw.choice([9, 99, 2030]))
        word = words[at]
        figures = [f"{word} {number}", f"{word} ({number})", f"{word} [{number}]", f"{number}.{number % 7}%"]
        figures += [f"${number},000", f"{number}/{number % 12}/{number % 30}", f"{number % 24}:{number % 60:02}"]
        names = [f"{word.title()},", word.title(), word.title(), word.upper(), f"{word[0].upper()}."]
        markup = [f"*{word}*", f"**{word}**", f"<b>{word}</b>", f"{word} |", f"{word}</p> <p>"]
        markup += [f"https://www.{word}.example/{number}", f"${word[0]}_{number % 4}$", f"{word} -", f'"{word}"']
        words[at] = draw.choice(figures + names + markup)
    return " ".join(words)


def repeats(code: list[str]) -> str:
    """Filler that means nothing is no natural language."""
    unit = draw.choice(code)[: draw.randint(1, 12)]
    return (unit * 400)[: draw.randint(60, 400)]


def main(downloads: Path) -> None:
    downloads.mkdir(parents=True, exist_ok=True)
    code, words = [], []
    for package, (_, suffixes) in CODE.items():
        for suffix in suffixes.split():
            some, comments = code_and_comments(unpacked(package, downloads), suffix)
            code, words = code + some, words + comments
    for package, (_, pattern, wanted) in PROSE.items():
        words += prose(unpacked(package, downloads), pattern, wanted)
    code += [repeats(code) for _ in range(1000)]
    words += [dressed(each) for each in draw.sample(words, len(words) // 2) if each.strip()]
    inputs, labels = ngrams.features(code + words), np.arange(len(code) + len(words)) < len(code)
    held = np.random.default_rng(0).random(len(labels)) < 0.1
    model = LogisticRegression(C=3, class_weight="balanced", max_iter=1000).fit(inputs[~held], labels[~held])
    auc = roc_auc_score(labels[held], model.decision_function(inputs[held]))
    print(f"{len(code):,} pieces of code and {len(words):,} of prose; ROC AUC {auc:.4f} on a held-out tenth")
    np.save(
        Path(ngrams.__file__).with_name(ngrams.WEIGHTS), np.append(model.coef_, model.intercept_).astype(np.float16)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
