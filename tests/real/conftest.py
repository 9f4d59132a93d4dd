import os
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def llama_example():
    if not (ROOT / ".testbed/smol-q8.gguf").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no llama.cpp; run `make test-real`")
    text = (ROOT / "examples/llama-cpp/fleet.yaml").read_text()
    return yaml.safe_load(text.replace("../..", str(ROOT)))
