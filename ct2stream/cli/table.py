"""CSV and TSV as spreadsheets save them, and Markdown's tables."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ct2stream.cli.entries import FileEntry
from ct2stream.cli.template import BRACE_HINT, Template, folded

TEXT_HINT = "If each line is a prompt, give --format text."
_PROMPT = Template("{prompt}")
_TEMPLATE_HINT = 'Say which to use, as in --template "Classify: {NAME}".'
_MISQUOTED = (
    "A cell starts with a quote that seems to be part of its text, and takes in all up to line "
    "{last}. Put quotes around the whole cell and double those within it, or use JSON Lines."
)
_HEAD = 100  # The header must be within this many lines.
_NO_DELIMITER = "\x1f"  # A table of one column may leave its commas or semicolons unquoted.
_DECLARED = re.compile(r'"?sep=([^"\n])"?\s*$', re.IGNORECASE)  # Excel's first line
_UNDERLINE = re.compile(r"(?=.*(---|===|-:? *\|))[-=:+|,;\s]+")
_NAMES = re.compile(r'"?[A-Za-z_][\w ]*"?([,;]"?[A-Za-z_][\w ]*"?)+\n')
# A cell with its quotes doubled, or the line under a Markdown table's header.
_ONLY_IN_TABLES = re.compile(rf'"[^"]*(""[^"]*)+"$|(?=.*\|){_UNDERLINE.pattern}$')
_NUMBER = re.compile(r"\W*\d[\W\d]*\w{0,3}")  # It also matches dates, prices and "5 kg".
_ID = re.compile(r" *\d{1,18}\s*")
_THOUSANDS = re.compile(r"\A\d{1,3},\d{3}\b")
_UNIT = re.compile(r"(?i)(?!\W*\d|n/?a$|[-?]$).{1,12}")
_NO_VALUE = re.compile(r"(?i)\W*|[(\[][\w ]*[)\]]|units?:?|text")
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(total[es]?|totaal|sum(me)?|gesamt(ergebnis)?|average):?")


def looks_like_table(head: list[str], name: str) -> bool:
    """Judge by `head`, the file's first lines that are not blank. Raise if it is ambiguous."""

    def names_prompt(line: str) -> bool:
        # In a phrase such as "Be brief, prompt, and kind", a comma and a space separate no cells.
        cells = re.split(r"[\t|]|[,;](?! )" if re.search(r"\w \w", line) else r"[\t|,;]", line)
        return "prompt" in (cell.strip(' "\n').lower() for cell in cells)

    # A title may come first. A tab after a label, as in "Translate:", starts no column.
    rows = list(itertools.dropwhile(lambda line: "\t" not in line.strip(), head))
    tabbed = sum("\t" in line.strip() for line in rows) >= max(2, len(rows) / 2)
    has_short_title = len(head) - len(rows) <= max(3, len(rows))
    if tabbed and has_short_title and not all(":" in row.partition("\t")[0] for row in rows[:2]):
        return True
    if _DECLARED.match(head[0]) or names_prompt(head[0]) or any(map(_ONLY_IN_TABLES.match, head)):
        return True
    if header := next(filter(names_prompt, head), None):
        raise ValueError(
            f"{name} has a line like a table's header, {header.strip()[:60]!r}. If the lines above "
            f"it are a title, give --format csv. {TEXT_HINT}"
        )
    return bool(_NAMES.fullmatch(head[0])) and all(re.search("[,;]", line) for line in head[1:2])


class _Header(NamedTuple):
    """A candidate for the header: one line, split at one of the possible delimiters."""

    start: int
    end: int
    delimiter: str
    cells: list[str]
    names: list[str]  # the cells that are not empty
    missing: list[str]  # the template's columns that this line lacks


def _find_header(name: str, head: list[str], delimiters: str, template: Template) -> _Header:
    """The first line that has every column that the prompt is made of."""

    def read(start: int, delimiter: str) -> _Header:
        reader = csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        names = list(filter(None, cells))
        missing = [n for n in template.names if folded(n) not in map(folded, names)]
        return _Header(start, start + reader.line_num, delimiter, cells, names, missing)

    declared, lines = _DECLARED.match(head[0]), []
    for start in range(bool(declared), len(head)):
        ways = [read(start, delimiter) for delimiter in (declared[1] if declared else delimiters)]
        if (best := min(ways, key=lambda way: (len(way.missing), -len(way.cells)))).names:
            lines.append(best)
    for header, below in itertools.zip_longest(lines, lines[1:]):
        # A lone cell such as "Prompt" is only a title if a wider header follows it.
        is_title = below and not below.missing and len(below.names) > len(header.names) == 1
        if not header.missing and not is_title:
            return header
    if not lines:
        raise ValueError(f"{name} has no prompts in it.")
    # Rows of data are no wider than their header, and a title is narrower.
    likely = min(lines[:10], key=lambda header: (len(header.missing), len(header.names) < 2))
    hint = _TEMPLATE_HINT if template is _PROMPT else BRACE_HINT
    raise ValueError(
        f"{name} has no column {' or '.join(map(repr, likely.missing))}. Line {likely.start + 1} "
        f"has {', '.join(map(repr, likely.names)):.300}. {hint} {TEXT_HINT}"
    )


class Table:
    def __init__(
        self, name: str, lines: Iterator[str], template: Template | None, tabs: bool
    ) -> None:
        csv.field_size_limit(2**31 - 1)
        head, self._template = list(itertools.islice(lines, _HEAD)), template or _PROMPT
        self._header = header = _find_header(name, head, "\t" if tabs else ",;\t|", self._template)
        try:
            used = self._template.find(header.names).values()
        except ValueError as error:
            raise ValueError(f"Line {header.start + 1} of {name}: {error}") from error
        self.unused_columns = [name for name in header.names if name not in used]
        self.delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
        self._spaced = f"{header.delimiter} " in head[header.start]  # People type "a, b".
        body, self._markdown = head[header.end :], False
        if body and _UNDERLINE.fullmatch(body[0]):
            body[0], self._markdown = "\n", self.delimiter == "|"
        self._lines = itertools.chain(body, lines)
        sample = {number: cells for number, cells, _ in self._rows(iter(body))}
        self._columns = _name_columns(header.cells, sample.values())
        self._units_line = min(sample) if _starts_with_units(sample.values()) else None

    def __iter__(self) -> Iterator[FileEntry]:
        rows = itertools.chain(self._rows(self._lines), [(0, [], None)])
        for (number, cells, problem), (next_line, _, _) in itertools.pairwise(rows):
            padded, problem = (
                dict(enumerate(cells)),
                problem or self._problem_of(cells, not next_line),
            )
            row = {name: padded.get(place, "") for place, name in self._columns.items()}
            if number == self._units_line:
                problem = "It looks like a row of units. Delete it, or if it is data, move it down."
            entry = FileEntry({"line": number}, extra=row, problem=problem)
            try:
                entry.prompt = self._template.fill(row)
            except ValueError as error:
                entry.problem = entry.problem or str(error)
            yield entry

    def _rows(self, source: Iterator[str]) -> Iterator[tuple[int, list[str], str | None]]:
        """Each row's first line, its cells, and what is wrong with its quotes."""
        source, copy = itertools.tee(map(_markdown_as_csv, source) if self._markdown else source)
        delimiter, spaced = self.delimiter, self._spaced
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for line in copy:
            before = reader.line_num
            try:
                cells, misquoted = next(reader), False
            except csv.Error:
                cells, misquoted = [], True
            lines = [line, *itertools.islice(copy, reader.line_num - before - 1)]
            number = self._header.end + before + 1
            if misquoted and len(lines) == 1 and delimiter in ("\t", _NO_DELIMITER):
                cells = line.removesuffix("\n").split(delimiter)  # Many programs quote nothing.
            elif misquoted or (len(lines) > 1 and self._are_rows(lines)):
                yield number, cells, _MISQUOTED.format(last=number + len(lines) - 1)
                continue
            stripped = [cell.strip() for cell in cells]
            repeats_header = len(cells) > 1 and stripped == self._header.cells
            # A table that was copied out of Markdown may still have its code fence.
            if any(stripped) and not repeats_header and stripped != ["```"]:
                yield number, cells, None

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether lines that were read as one row are really several, joined by stray quotes."""
        rows = [line.split(self.delimiter) for line in lines if line != "\n"]
        if not len(rows[0]) == len(rows[-1]) == len(self._header.cells) > 1:
            return False
        # Prose has commas, as in "12,000", and code has tabs, so a count of cells is not enough.
        ids = [column for column in zip(*rows, strict=False) if all(map(_ID.fullmatch, column))]
        numbered = bool(ids) and not _THOUSANDS.search(lines[-1])
        return numbered or (self.delimiter == "\t" and bool(rows[-1][0]))

    def _problem_of(self, cells: list[str], is_last: bool) -> str | None:
        for place, cell in enumerate(cells):
            if cell.strip() and place not in self._columns:
                return (
                    f"Its cell {place + 1}, {cell[:40]!r}, has no name in the header. Name that "
                    f"column, or put quotes around a cell that has a {self.delimiter!r} in it."
                )
        label, *others = filter(None, map(str.strip, cells))
        # Before the last row, a lower-case "sum" is more likely to be data.
        is_total = _TOTAL.fullmatch(label) and (is_last or label[0].isupper())
        if is_total and others and all(map(_NUMBER.fullmatch, others)):
            return "It looks like a row of totals. Delete it, or if it is data, use JSON Lines."
        if any(self._header.cells[len(cells) :]):
            return "It has fewer cells than the header. Add an empty cell for each that it lacks."
        return None


def _markdown_as_csv(line: str) -> str:
    cells = re.split(r"(?<!\\)\|", line.replace('"', '""'))
    quoted = "|".join(f'"{cell.strip()}"' for cell in cells).replace("\\|", "|")
    is_rule = re.search("--|:-:", line) and not line.strip("-:| \n")
    return "" if is_rule else quoted


def _name_columns(names: list[str], rows: Iterable[list[str]]) -> dict[int, str]:
    """A unique name for each column, except those that only pad the rows."""
    columns: dict[int, str] = {}
    filled = {place for row in rows for place, cell in enumerate(row) if cell.strip()}
    for place, given in enumerate(names):
        name = given or f"column_{place + 1}"
        while name in columns.values() or (name != given and name in names):
            name += f"_{place + 1}"
        if given or place in filled:
            columns[place] = name
    return columns


def _starts_with_units(rows: Iterable[list[str]]) -> bool:
    """Whether the first row has units over columns of numbers, and no value over the others."""
    found = False
    for first, *rest in itertools.zip_longest(*rows, fillvalue=""):
        first, rest = first.strip(), list(filter(str.strip, rest))
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in rest)
        if _UNIT.fullmatch(first) and numbers > max(1, len(rest) / 2):
            found = True
        elif not _NO_VALUE.fullmatch(first):
            return False
    return found
