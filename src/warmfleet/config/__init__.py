"""fleet.yaml and profile files, as typed settings."""
