"""Cases, the reader interface, and the vocabularies of sequence names and label names."""

from zoo_core.cases.case import Case

__all__ = ["Case"]
