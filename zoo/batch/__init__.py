"""Segmenting many cases: on one machine, as one shard of a job array, or on a Dask cluster."""
