"""The benchmarks take too long for CI, which can still see that what they import is there."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDS_AN_EXTRA = {"ray_rule.py"}


def test_every_benchmark_finds_what_it_imports():
    imports = [
        ast.unparse(statement)
        for script in sorted((ROOT / "benchmarks").glob("*.py"))
        if script.name not in NEEDS_AN_EXTRA
        for statement in ast.parse(script.read_text()).body
        if isinstance(statement, ast.Import | ast.ImportFrom)
    ]
    assert "import proxies" in imports
    program = "\n".join(["import sys; sys.path.append('benchmarks')", *imports])
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
