"""The comparison must accept additions and report everything that breaks an existing caller."""

import pytest

from tests.public_interface.pins import find_breaking_changes

RELEASED_LINES = ["serve: --port default=8000", "backup: argument 0 required input"]


@pytest.mark.parametrize("new_line", ["serve: --verbose switch", "audit: argument 0 required input"])
def test_optional_input_or_new_subject_is_compatible(new_line):
    assert find_breaking_changes(RELEASED_LINES, [*RELEASED_LINES, new_line]) == []


def test_changed_line_is_reported():
    changes = find_breaking_changes(RELEASED_LINES, ["serve: --port default=80", RELEASED_LINES[1]])
    assert changes == ["removed or changed: serve: --port default=8000"]


def test_new_required_input_is_reported():
    changes = find_breaking_changes(RELEASED_LINES, [*RELEASED_LINES, "serve: --key required input"])
    assert changes == ["added: serve: --key required input"]
