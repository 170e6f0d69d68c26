"""Models and ensembles: loading, prediction, post-processing, import and export."""
