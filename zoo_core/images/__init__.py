"""Single volumes: file reading, geometry, resampling and label conventions."""
