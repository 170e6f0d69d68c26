"""`zoo measure`: tables of cases, of lesions, and of changes between visits."""
