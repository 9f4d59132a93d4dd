import pytest


@pytest.fixture
def write(tmp_path):
    def write(content, name="traffic.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
