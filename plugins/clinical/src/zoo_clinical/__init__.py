"""Clinical file formats, registration and brain extraction for glioma-zoo."""
