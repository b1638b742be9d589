"""Every third-party package that the product imports is declared in pyproject.toml."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[1]
OWN_PACKAGES = {"tldp_pricing", "tldp_core"}


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_imported_packages_are_declared():
    """An import inside a function can be optional, so only those at module level count."""
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    declared_names = set(map(normalize_name, project["dependencies"]))
    paths = [path for name in ("app", "tldp_core", "migrations") for path in (PROJECT_ROOT / name).rglob("*.py")]
    pattern = re.compile(r"^(?:import (\w+)[\w. ]*$|from (\w+)[\w.]* import )", re.MULTILINE)
    modules = {"".join(groups) for path in paths for groups in pattern.findall(path.read_text(encoding="utf-8"))}
    distributions = packages_distributions()
    assert {
        module
        for module in modules - sys.stdlib_module_names - OWN_PACKAGES
        if declared_names.isdisjoint(map(normalize_name, distributions[module]))
    } == set()
