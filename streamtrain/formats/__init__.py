"""One reader per on-disk format, and their detection."""
