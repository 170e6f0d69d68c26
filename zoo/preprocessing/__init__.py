"""Load, register, skull-strip and resample a case into a `Scan`."""
