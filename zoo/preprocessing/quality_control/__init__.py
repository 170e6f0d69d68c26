"""Checks that a scan's voxels match its sequence names and that its sequences are aligned."""
