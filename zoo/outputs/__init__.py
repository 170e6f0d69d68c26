"""Results, their records, and the store that owns an output directory."""
