"""A pytest plugin: runs other people's tests under the patch, and notes which reach the engine."""

import json
import os
from pathlib import Path

import pytest

from surefoot.sklearn import patch, summary

reached, outcomes = set(), {}


def pytest_configure():
    patch(force=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = summary().served.total()
    try:
        return (yield)
    finally:
        if summary().served.total() > before:
            reached.add(item.nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    record = {"reached": sorted(reached), "outcomes": outcomes}
    Path(os.environ["PATCHED_TESTS_RECORD"]).write_text(json.dumps(record))
