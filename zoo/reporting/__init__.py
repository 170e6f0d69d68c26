"""The page for reviewing a cohort."""
