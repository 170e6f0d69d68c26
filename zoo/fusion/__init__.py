"""`zoo fuse`: merging masks and probability maps that any tool has saved."""
