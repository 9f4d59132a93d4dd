"""Request logs and demand series: read, expand and generate."""
