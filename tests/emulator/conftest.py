import pytest

from tests.emulator.rig import emulator


@pytest.fixture
async def client():
    async with emulator() as client:
        yield client
