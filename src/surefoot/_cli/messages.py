"""What commands tell the user on standard error, which leaves standard output to the answer."""

import sys

from surefoot._index.results import SearchReport


def say(message: str) -> None:
    print(message, file=sys.stderr)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def say_where_it_ran(report: SearchReport, queries: int, metric: str) -> None:
    say(
        f"searched {count(queries, 'query', 'queries')} ({metric}) in {report.seconds:.3g} s "
        f"on device {report.device}: {report.reason}"
    )
