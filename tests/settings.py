import yaml

from warmfleet.config.load import load_settings


def settings_of(tmp_path, mapping):
    """The settings of a real fleet.yaml in that folder. Give paths as text."""
    path = tmp_path / "fleet.yaml"
    path.write_text(yaml.safe_dump(mapping, sort_keys=False))
    return load_settings(path)
