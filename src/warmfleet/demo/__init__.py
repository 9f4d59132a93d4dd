"""The real controller and gateway over emulated replicas, on a shortened clock."""
