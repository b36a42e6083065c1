"""Which text is a category, which columns only name their rows, and which were misread on their way here."""

import re

from .values import Values

NEARLY_ALL = 0.9  # 800 schools in 1,000 rows are a category; the titles of films, 95% distinct, are not
FEWEST_IDS = 10  # fewer distinct values than this are levels, however rarely they repeat

_PROSE_WORDS = 6  # on average; the names of people, places and products have fewer
_PROSE_DISTINCT = 0.5  # of its rows: free text repeats its short answers
_HARMLESS_LEVELS = 20  # so few numbers or dates lose little by being read as levels
_MOST_PLACEHOLDERS = 3  # distinct words among numbers, such as "?" and "n/a"
_EXAMINED = 1000  # distinct values

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|uuid|guid|key)|id[\W_].*)|.*[a-z](Id|ID)"
    # What pandas, R, Arrow and spreadsheets call a row number.
    r"|(?i:|index|row|row[\W_]?(names?|number|no|nr)|unnamed: \d+|__index_level_\d+__)"
)
_NUMBER = re.compile(r"[-+(]?[$€£]? ?-?(\d*|\d{1,3}([,.'\s]\d{3})+)[.,]?\d+([eE][-+]?\d+)?(\s?[%€)]| [a-z°]{1,6})?")
_CODE = re.compile(r"\d+(\.0)?")
_DATE = re.compile(
    r"(\d{1,2}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ](\d\d|\d{4})"
    r"|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|[A-Za-z]{3,9} \d{1,2}, \d{4})([T ].*)?"
)


def is_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name.strip()) is not None


def kind_of_levels(levels: list[str], rows: int) -> str:
    """One of "category", "id" and "text", for the distinct values of ``rows`` rows that have one."""
    if len(levels) < FEWEST_IDS or len(levels) <= _PROSE_DISTINCT * rows:
        return "category"
    if sum(len(level.split()) for level in levels) >= _PROSE_WORDS * len(levels):
        return "text"
    return "id" if len(levels) > NEARLY_ALL * rows else "category"


def refuse_misread(values: Values, levels: list[str], name: str) -> None:
    """Refuse numbers or dates that a file reader left as text: as levels they would silently lose their order.

    Whole numbers pass as codes if nothing stands among them, or if all have one length, as postcodes do.
    """
    if values.categorical or len(levels) <= _HARMLESS_LEVELS:
        return
    levels = levels[:: len(levels) // _EXAMINED + 1]
    numbers = [level for level in levels if _NUMBER.fullmatch(level)]
    words = len(levels) - len(numbers)
    if all(map(_CODE.fullmatch, numbers)):
        measured = 0 < words <= _MOST_PLACEHOLDERS and len(set(map(len, numbers))) > 1
    else:
        measured = words <= _MOST_PLACEHOLDERS or len(numbers) > NEARLY_ALL * len(levels)
    if measured:
        what, fix = "numbers", "convert it, as with read_csv's na_values, decimal and thousands"
    elif sum(_DATE.fullmatch(level) is not None for level in levels) > NEARLY_ALL * len(levels):
        what, fix = "dates", "parse it, as with pandas.to_datetime and a format"
    else:
        return
    text, row = values.first_text()
    raise ValueError(
        f"{name} holds {what} as text, with {text!r} at row {row}: {fix}, or make it a categorical if these are codes"
    )
