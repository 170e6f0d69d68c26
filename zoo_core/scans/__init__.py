"""Intensity normalisation, contrast enhancement, and the interfaces of preparers."""
