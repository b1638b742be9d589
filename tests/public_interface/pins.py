"""Compare a description of the product with an expected file.

A description is a list of lines of the form `subject: fact`, such as `serve: --port default=8000`. The files in
`expected/` record what was released. To create a missing one, run its test with RECORD_EXPECTED=1. An existing file
is never overwritten: append lines to pin an addition, and remove a line only for a documented breaking change.
"""

import os
from pathlib import Path

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")
REQUIRED_INPUT = "required input"


def load_expected_lines(file_name, actual_lines):
    """Return the lines of `file_name`. If it is missing and RECORD_EXPECTED is set, write `actual_lines` first."""
    path = EXPECTED_DIRECTORY / file_name
    if not path.exists() and os.environ.get("RECORD_EXPECTED"):
        path.write_text("".join(f"{line}\n" for line in dict.fromkeys(actual_lines)), encoding="utf-8")
    assert path.exists(), f"{path} does not exist; create it by running this test with RECORD_EXPECTED=1"
    return path.read_text(encoding="utf-8").splitlines()


def find_breaking_changes(expected_lines, actual_lines):
    """Return the expected lines that are missing, and the new required inputs of subjects that were released."""
    released_subjects = {line.partition(": ")[0] for line in expected_lines}
    missing_lines = [f"removed or changed: {line}" for line in expected_lines if line not in actual_lines]
    new_requirements = [
        f"added: {line}"
        for line in actual_lines
        if line.endswith(REQUIRED_INPUT) and line not in expected_lines and line.partition(": ")[0] in released_subjects
    ]
    return missing_lines + new_requirements


def assert_backward_compatible(file_name, actual_lines):
    """Assert that `actual_lines` differs from `file_name` only by optional additions."""
    changes = find_breaking_changes(load_expected_lines(file_name, actual_lines), actual_lines)
    assert not changes, "\n".join([f"breaking changes against {file_name}:", *changes])


def assert_unchanged(file_name, actual_lines):
    """Assert that `actual_lines` and `file_name` contain the same lines, in any order."""
    expected, actual = set(load_expected_lines(file_name, actual_lines)), set(actual_lines)
    changes = [f"- {line}" for line in sorted(expected - actual)] + [f"+ {line}" for line in sorted(actual - expected)]
    assert not changes, "\n".join([f"differences from {file_name}:", *changes])


def describe_json_keys(value, path):
    """Yield a `path: key` line for each key of each object in `value`. `[]` in a path stands for any array index."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}: {key}"
            yield from describe_json_keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from describe_json_keys(child, f"{path}[]")
