"""The arguments of the commands that read vectors."""

import argparse

from surefoot._protocols.metrics import METRICS

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add_reading_arguments(parser)
    parser.add_argument(
        "--device",
        default="auto",
        help="auto, cpu, gpu, all, or names from `surefoot devices` with commas",
    )


def add_reading_arguments(parser: argparse.ArgumentParser, with_labels: bool = True) -> None:
    parser.add_argument(
        "--metric",
        choices=METRICS,
        metavar="METRIC",
        help=f"{', '.join(METRICS)}. The default is the one that DATA names, or else euclidean",
    )
    parser.add_argument(
        "--degrees",
        action="store_true",
        help="rows are latitude and longitude in degrees, and distances are great-circle km",
    )
    group = parser.add_argument_group("columns, by name or by position from 0")
    group.add_argument(
        "--columns",
        type=_column_list,
        metavar="A,B",
        help="the columns that make the vector, such as x,y or 2-9. The default is a column of "
        "lists, or else every column of numbers that is not an id",
    )
    group.add_argument("--id-column", metavar="C", help="the column whose text names each row")
    group.add_argument(
        "--query-columns",
        type=_column_list,
        metavar="A,B",
        help="the same for QUERIES, where its columns are not named like those of DATA",
    )
    group.add_argument("--query-id-column", metavar="C", help="the same for QUERIES")
    if with_labels:
        group.add_argument(
            "--labels",
            metavar="FILE",
            help="name DATA's rows from another file: its lines, or with --id-column that column",
        )
    else:
        parser.set_defaults(labels=None)
    group.add_argument(
        "--skip-incomplete",
        action="store_true",
        help="leave out rows with an empty, non-numeric or infinite value, instead of stopping",
    )
    group = parser.add_argument_group("text files, where detection needs help")
    group.add_argument(
        "--header", type=int, metavar="LINE", help="the header's line from 1, or 0 for no header"
    )
    group.add_argument(
        "--delimiter",
        type=lambda text: _DELIMITER_NAMES.get(text, text),
        metavar="CHAR",
        help="a character, tab or space",
    )
    group.add_argument("--decimal", metavar="CHAR", help="the decimal mark: . or ,")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")


def _column_list(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise argparse.ArgumentTypeError("needs at least one column")
    return items


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)
