"""The built-in aggregators, and the options that every network accepts."""
