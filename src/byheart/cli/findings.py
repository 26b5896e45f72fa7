"""The commands for acting on an audit."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import byheart
from byheart.cli.console import print_lines, showing_progress
from byheart.cli.dispatch import Flags, keywords
from byheart.lm.settings import ReadingSettings
from byheart.models.loading.settings import LoadingSettings
from byheart.report.formatting import count, listed, one_line, percent
from byheart.validation import whole

_Audit = Annotated[Path, Parameter(help="The folder of a finished audit.")]
_Tokenizer = Annotated[str | None, Parameter(help="The audit's tokenizer, if it has moved.")]


def find(
    *corpus: Annotated[Path, Parameter(required=True)],
    text: Annotated[str, Parameter(allow_leading_hyphen=True)],
    limit: int | None = None,
    tokenizer: str | None = None,
    redact: bool = False,
    settings: Flags[ReadingSettings] = None,
) -> None:
    """List every place where a text occurs in a corpus, however it was tokenized.

    Args:
        corpus: Files, folders or globs, as for audit.
        text: The exact text to look for.
        limit: List only this many places. All are counted.
        tokenizer: A hub name or folder, for records that hold token ids.
        redact: List the places without the text around them.
    """
    from byheart.data.corpus import inputs_of
    from byheart.data.text_search import Places, occurrences
    from byheart.data.tokenizer import load_tokenizer

    counts, most = Places(), None if limit is None else whole("limit", limit, 0)
    inputs = inputs_of(corpus, (settings or ReadingSettings()).reading)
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
    finding: Annotated[str | None, Parameter(help="The finding's id, as the report gives it.")] = None,
    document: Annotated[int | None, Parameter(help="In place of --finding, a record's number.")] = None,
    offset: Annotated[int | None, Parameter(help="A tested offset in it. By default, its first ten findings.")] = None,
    model: Annotated[str | None, Parameter(help="The audited model, if it has moved.")] = None,
    tokenizer: _Tokenizer = None,
    settings: Flags[LoadingSettings] = None,
) -> None:
    """Generate a finding again with the model. This prints corpus text, unless the audit is redacted."""
    with showing_progress():
        replays = byheart.replay(**keywords(**locals()))
    for each in replays:
        result = "reproduced" if each["extracted"] else "not reproduced verbatim"
        if each["match"] == "sampled":
            result = f"given by one sample with a probability of {percent(each['probability'])}"
        elif each["match"] == "near" and each["extracted"]:
            result = "nearly reproduced"
        print_lines(one_line(f"{each['place']}: the {each['test']} at offset {each['offset']} is {result}."))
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
    from byheart.lm.commands.export import why_partial

    with showing_progress():
        records = byheart.export(run, out=out, redact=redact, tokenizer=tokenizer)
    actions = [f"{records['action'].to_pylist().count(each):,} to {each}" for each in ("drop", "deduplicate", "trim")]
    if len(records):
        print_lines(
            f"Listed {count(len(records), 'record')} in {out}: {listed(actions)}. "
            f"Remove the {records['keep'].to_pylist().count(False):,} whose keep is false."
        )
    else:
        print_lines(f"There is nothing to remove for what the audit found, so {out} lists no record.")
    audit = byheart.Run.open(run)
    if why := why_partial(audit):
        print_lines(why)
    if doubts := audit.summary["doubts"]:
        print_lines(one_line(f"The audit may have missed records. {' '.join(doubts)}"))
