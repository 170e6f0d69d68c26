"""Discovery of cases and masks on disk, from file names, headers and manifests."""
