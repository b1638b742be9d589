"""The on-disk cache of compiled kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import tldp_core

KERNEL_TEMPLATE = """
from tldp_core.jit import compile_kernel
{imports}

@compile_kernel
def {name}():
    return {expression}
"""


def test_cached_kernel_is_recompiled_when_its_callee_changes(tmp_path):
    package = tmp_path / "tldp_core"
    package.mkdir()
    for name in "__init__.py", "jit.py":
        shutil.copy(Path(tldp_core.__file__).with_name(name), package)
    imports = "from tldp_core.callee import get_value"
    (package / "caller.py").write_text(KERNEL_TEMPLATE.format(imports=imports, name="call", expression="get_value()"))

    def run_caller(callee_value):
        (package / "callee.py").write_text(
            KERNEL_TEMPLATE.format(imports="", name="get_value", expression=callee_value)
        )
        code = "from tldp_core.caller import call; print(call(), len(call.stats.cache_hits))"
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, text=True).split()

    assert run_caller(1) == ["1", "0"]
    assert run_caller(1) == ["1", "1"]
    assert run_caller(2) == ["2", "0"]
