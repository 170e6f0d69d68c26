"""What a writer is given: a saved result, and each region's colour."""
