"""Metrics on arrays: surface distances, lesion measurements, scoring protocols and statistics."""
