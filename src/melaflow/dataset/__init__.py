"""Decoded images: ingest, duplicates, groups and the split."""
