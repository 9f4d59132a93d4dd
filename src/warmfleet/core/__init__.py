"""Every decision, as pure code that the live controller and the replay share."""
