import pytest

from tests.settings import settings_of
from warmfleet.errors import InputError


def secret_of(tmp_path, **source):
    chat = {"slo": {"ttft": "3s"}, "replicas": {"max": 1}, "api_key": source}
    return settings_of(tmp_path, {"models": {"chat": chat}}).models["chat"].api_key


@pytest.fixture(params=["env", "file"])
def holding(request, tmp_path, monkeypatch):
    """A secret whose source is filled only after the settings are loaded."""

    def holding(text):
        secret = secret_of(tmp_path, **{request.param: "THE_SOURCE"})
        if text is not None:
            monkeypatch.setenv("THE_SOURCE", text)
            (tmp_path / "THE_SOURCE").write_bytes(text.encode(errors="surrogateescape"))
        return secret

    return holding


@pytest.mark.parametrize("text", ["sk-a b", " sk-a b\n", "\ufeffsk-a b\r\n"])
def test_a_secret_is_read_on_demand_without_what_an_editor_adds(holding, text):
    secret = holding(text)
    assert secret.reveal() == "sk-a b"
    assert "sk-a" not in f"{secret} {secret!r}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "is not set|No such file"),
        (" \n", "is empty"),
        ("sk-a\nsk-b", "one line"),
        ("sk-a\u200b", "ASCII"),
        ("sk-a\udcff", "ASCII"),
        ("sk-a" * 10_000, "at most 8,000"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_an_unusable_secret_is_named_and_never_shown(holding, text, expected):
    with pytest.raises(InputError, match=f"THE_SOURCE.*({expected})") as raised:
        holding(text).reveal()
    assert "sk-a" not in str(raised.value)
