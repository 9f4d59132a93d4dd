"""What engines say about themselves, fetched and translated into the core's samples."""
