"""The ways in which programs print a whole vector into one cell."""

import re

_NUMBER = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_FRACTION = re.compile(r"(?<![\w.])\d*+\.\d++(?!\.)|\d[eE][-+]\d")
# tensor([1, 2], device='cuda:0'), array('f', [1, 2]), DenseVector([1, 2]) and their like.
_WRAPPED = re.compile(
    r"(?s)(?:<tf\.Tensor:[^\[]*?numpy=)?[A-Za-z_][\w.]*+\((?:'\w', )?\s*+"
    r"(\[\s*+\[[^\[\]]*+\]\s*+\]|\[[^\[\]]*+\])\s*+(?:,[^\[]*)?\)>?"
)
_BATCH_OF_ONE = re.compile(r"\[\s*+(\[[^\[\]]*+\])\s*+\]")
_SCALAR = re.compile(r"(?:np\.(?:float|u?int)\d++|tensor|Decimal)\(([^()\[]*+)\)")
# Whole numbers in quotes are more often codes.
_QUOTED = rf"""(?=[^.e]*+[.e])["']{_NUMBER}["']"""
_LIST = re.compile(
    rf"(?s)[\[{{]\s*+(?:[-+.\d]|nan|(?i:true|false)[,\s]|np\.|tensor\(|Decimal\(|{_QUOTED}).*[\]}}]"
)
# Without square brackets: 1.5 2.5, 1.5|2.5, (1.5, 2.5) and R's c(1.5, 2.5).
_BARE = re.compile(rf"{_NUMBER}(?:(?:\s*+[,;|]\s*+|\s++){_NUMBER})++")
_TUPLE = re.compile(r"(?:c|\w{0,16}(?:Array|List|Vector|Seq)\w*+)?\(([^()]*+)\)")
# A telephone number is no vector.
_WHOLE_NUMBERS = re.compile(r"(?:-?(?:0|[1-9]\d*+)(?:[\s,;|]++|\Z)){4,}+")
# Too few to tell from codes, unless a whole column has equally many.
_FEW_WHOLE_NUMBERS = re.compile(r"-?\d++(?:[,;|\t] ?-?\d++){1,2}+")
_DECIMAL_COMMAS = re.compile(r"(?=.*,)-?\d++(?:,\d++)?+(?:[;|] ?-?\d++(?:,\d++)?+)++")
# Records of numbers: {'x': 1.5, 'y': 2.5} and Row(x=1.5, y=2.5).
_FIELD = rf"""["']?+[\w$]++["']?+\s*+[:=]\s*+["']?+{_NUMBER}["']?+"""
_RECORDS = re.compile(rf"\w*+[\[({{]++\s*+(?:{_FIELD}[\s,{{}}]*+)++[\])]?+")
# Anywhere in a cell: numbers that fill a pair of brackets, or three fractions in a row.
_IN_BRACKETS = re.compile(rf"[\[({{<]\s*+{_NUMBER}(?:[\s,;:]++{_NUMBER})++\s*+[\])}}>]")
_RUN = re.compile(r"(?<![\d.])(?:-?\d++\.\d++(?:[eE][-+]?\d++)?+[\s,;:|]++){2}-?\d++\.\d")
_INTERVAL = re.compile(r"\([^,]*+,[^,]*\]|\[[^,]*+,[^,]*\)")
_WORD, _MOST_WORDS = re.compile(r"[^\W\d]{2,}+"), 6
_INDEXED = re.compile(rf"\d++:{_NUMBER}(?:[\s,;]++\d++:{_NUMBER})++")
# Bytes in base64 or hexadecimal, longer than any common digest, or as Python prints them.
_LEAST_ENCODED = 136
_ENCODED = re.compile(rf"(?=[^\d]*+\d)(?:\\x)?[\w+/=-]{{{_LEAST_ENCODED},}}+")
_AFTER_A_KEY = r"[^\s:|;=]++[\s:|;=]-?\d++\.\d{4,}+"
_FRAGMENT = re.compile(
    rf"(?:.*\[|[\w.]*+[({{]++)\s*+{_NUMBER}|{_NUMBER}\s*+(?:\][\])}}]*+|(?<=\.\d)\d*+[)}}]++)"
    rf"|{_AFTER_A_KEY}"
)
# How a cell can begin with a letter and yet be one of the above.
LETTER_FIRST = rf"[^(\[<]{{0,32}}+[(\[<]|b['\"]|[\w+/=-]{{{_LEAST_ENCODED}}}|{_AFTER_A_KEY}\s*\Z"


def _unwrapped(text: str) -> str:
    for pattern in (_WRAPPED, _BATCH_OF_ONE):
        if match := pattern.fullmatch(text):
            text = match[1]
    return text


def is_list(text: str) -> bool:
    """Whether it is surely a list of numbers, as Python, JSON, NumPy or PostgreSQL writes one."""
    return bool(_LIST.fullmatch(_unwrapped(text)))


def is_vector_like(text: str) -> bool:
    """Whether it may be a vector, in a spelling that may or may not be readable."""
    if _INDEXED.fullmatch(text) or _ENCODED.fullmatch(text):
        return True
    if _DECIMAL_COMMAS.fullmatch(text):
        return True
    if _RECORDS.fullmatch(text):
        return len(_FRACTION.findall(text)) > 1
    if text.startswith(("b'", 'b"')):
        return text.count("\\x") >= 4
    inside = _TUPLE.fullmatch(text)
    if inside and _BARE.fullmatch(inside[1].strip()):
        return True
    if _BARE.fullmatch(text):
        return len(_FRACTION.findall(text)) > 1 or bool(_WHOLE_NUMBERS.fullmatch(text))
    if _INTERVAL.fullmatch(text):
        return False
    groups = _IN_BRACKETS.findall(text)
    listed = any(len(_FRACTION.findall(it)) > 1 or it.count(",") > 2 for it in groups)
    # Prose may quote a few numbers.
    return (listed or bool(_RUN.search(text))) and len(_WORD.findall(text)) <= _MOST_WORDS


def is_few_whole_numbers(text: str) -> bool:
    """Whether it is like `34;82;33`."""
    return bool(_FEW_WHOLE_NUMBERS.fullmatch(text.strip()))


def is_fragment(text: str) -> bool:
    """Whether it is an end of a vector that was split at its own separators, such as `[0.5`."""
    return bool(_FRAGMENT.fullmatch(text))


def scalar_inside(text: str) -> str:
    """The number in np.float32(1.5), tensor(1.5) or Decimal('1.5'); any other text as it is."""
    return match[1].strip("'") if (match := _SCALAR.fullmatch(text)) else text


def list_items(cell: str) -> list[str]:
    """The text of each value; none if the cell is no list that can be read."""
    text = _unwrapped(cell.strip())
    if _LIST.fullmatch(text):
        text = _SCALAR.sub(r"\1", text[1:-1]).replace('"', "").replace("'", "")
    else:
        text = inside[1].strip() if (inside := _TUPLE.fullmatch(text)) else text
        if not _BARE.fullmatch(text):
            return []
    separators = [it for it in ",;|" if it in text]
    if len(separators) > 1:  # Its commas may be decimal marks.
        return []
    return text.split(separators[0] if separators else None)
