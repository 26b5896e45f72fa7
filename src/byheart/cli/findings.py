"""The commands for acting on an audit."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import byheart
from byheart.data.records import Format, Reading
from byheart.validation import whole

_Audit = Annotated[Path, Parameter(help="The folder of a finished audit.")]
_Tokenizer = Annotated[str | None, Parameter(help="The audit's tokenizer, if it has moved.")]


def find(
    *corpus: Annotated[Path, Parameter(required=True)],
    text: Annotated[str, Parameter(allow_leading_hyphen=True)],
    limit: int | None = None,
    tokenizer: str | None = None,
    field: str | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    token_bytes: int | None = None,
    separator: int | Literal["none"] | None = None,
    row_tokens: int | None = None,
    redact: bool = False,
) -> None:
    """List every place where a text occurs in a corpus, however it was tokenized.

    Args:
        corpus: Files, folders or globs, as for audit.
        text: The exact text to look for.
        limit: List only this many places. All are counted.
        tokenizer: A hub name or folder, for records that hold token ids.
        field: The field or column that holds the text.
        format: The kind of the corpus files. By default, told from each name.
        encoding: The encoding of files that have no byte-order mark. By default, UTF-8.
        token_bytes: For token files, as for audit.
        separator: The same.
        row_tokens: The same.
        redact: List the places without the text around them.
    """
    from byheart.cli.output import print_lines
    from byheart.data.corpus import inputs_of
    from byheart.data.text_search import Places, occurrences
    from byheart.data.tokenizer import load_tokenizer
    from byheart.report.formatting import count, one_line

    counts, most = Places(), None if limit is None else whole("limit", limit, 0)
    inputs = inputs_of(corpus, Reading(field, format, encoding, token_bytes, separator, row_tokens))
    units = {source.name: source.unit for source in inputs.sources}
    for place in occurrences(inputs, tokenizer and load_tokenizer(tokenizer), text, most, counts):
        where = f"{place.source}, {units[place.source]} {place.line} (document {place.document})"
        print_lines(one_line(where if redact else f"{where}: {place.excerpt}"))
    notes = {note for source in inputs.sources for note in source.notes}
    notes |= {f"{name} was not read ({reason})" for name, reason in list(inputs.skipped.items())[:5]}
    print_lines(
        f"Found {count(counts.total, 'place')} in {count(counts.documents, 'document')}.",
        *(one_line(f"Note: {note}.") for note in sorted(notes)),
    )


def replay(
    run: _Audit,
    /,
    *,
    document: Annotated[int, Parameter(help="The finding's document, as the report gives it.")],
    offset: Annotated[int | None, Parameter(help="Its offset. By default, the document's first ten findings.")] = None,
    model: Annotated[str | None, Parameter(help="The audited model, if it has moved.")] = None,
    tokenizer: _Tokenizer = None,
    device: Annotated[str, Parameter(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    allow_pickle: Annotated[bool, Parameter(help="As for audit.")] = False,
    trust_remote_code: Annotated[bool, Parameter(help="As for audit.")] = False,
) -> None:
    """Let the model write a finding again. This prints corpus text, unless the audit is redacted."""
    from byheart.cli.console import watching
    from byheart.cli.output import print_lines
    from byheart.report.formatting import one_line

    loading: Any = {"device": device, "allow_pickle": allow_pickle, "trust_remote_code": trust_remote_code}
    with watching():
        replays = byheart.replay(run, document=document, offset=offset, model=model, tokenizer=tokenizer, **loading)
    for each in replays:
        verdict = "reproduced" if each["extracted"] else "not reproduced word for word"
        print_lines(one_line(f"{each['place']}: the {each['test']} at offset {each['offset']} is {verdict}."))
        if each["output"] is not None:
            print_lines(*(f"  {name + ':':<10}{one_line(each[name])}" for name in ("prompt", "expected", "output")))


def export(
    run: _Audit,
    /,
    *,
    out: Annotated[Path, Parameter(help="A new .csv, .jsonl or .parquet file.")],
    redact: Annotated[bool, Parameter(help="Leave out the excerpts, as for a redacted audit.")] = False,
    tokenizer: _Tokenizer = None,
) -> None:
    """List the records to drop or deduplicate before training again."""
    from byheart.cli.console import watching
    from byheart.cli.output import print_lines
    from byheart.lm.commands.export import PARTIAL
    from byheart.report.formatting import count, listed, one_line

    with watching():
        records = byheart.export(run, out=out, redact=redact, tokenizer=tokenizer)
    actions = [f"{records['action'].to_pylist().count(each):,} to {each}" for each in ("drop", "deduplicate", "trim")]
    print_lines(
        f"Listed {count(len(records), 'record')} in {out}: {listed(actions)}. "
        f"Remove the {records['keep'].to_pylist().count(False):,} whose keep is false."
    )
    if "partial" in records.column_names:
        print_lines(PARTIAL)
    if doubts := byheart.Run.open(run).summary["doubts"]:
        print_lines(one_line(f"The audit may have missed records. {' '.join(doubts)}"))
