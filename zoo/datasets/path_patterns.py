"""Patterns for patient IDs, visits and directory names, in the syntax of `word_matching`."""

from zoo_core.cases.sequence_names import PLANE

PATIENT_ID = r"(?:p|pt|pat|patient|sub|subj|subject|case|id) ?\d+"
_DATE = r"(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:0[1-9]|[12]\d|3[01])(?!\d{1,5}\b)"
VISIT = (
    rf"{_DATE}|baseline|(?:follow ?up|fu|recurrence)(?: ?\d+)?|(?:pre|post) ?op(?:erative)?"
    r"|(?:visit|time|time ?point|tp|session|ses|week|month|day|year) ?\d+(?:-\d)?|ses-[a-z0-9]+"
)
# In a file name, a visit may also be a year, and a date may be followed by a time.
VISIT_IN_FILENAME = rf"(?P<visit>{VISIT}|199\d|20[0-3]\d)(?:(?<=\d{{8}})\d{{6}})?"
VISIT_DIRECTORY = rf"{VISIT}|pre|post"

# Words that describe an image, and so are not part of a case ID.
PREDICTION_WORDS = r"mask|pred|prediction"
DESCRIPTIVE_WORDS = (
    rf"brain|final|tumou?r|ground|scan|image|img|mri?|{PLANE}|t?se|fse|{PREDICTION_WORDS}"
)
DEFACING_MASK = r"deface ?mask|defacing|face ?mask"

# A case is never named after such a directory, but after an ancestor.
GENERIC_DIRECTORY = r"anat|skull ?strip(?:ped)?"
# The search for a patient's directory passes these, going up from a visit or a generic directory.
INTERMEDIATE_DIRECTORY = (
    r"nifti|nii|dicom|raw|native|atlas|scans?|images?|mri?|structural|stripped"
    r"|(?:co)?registered|(?:pre)?processed|.*segmentation"
)
# Such a directory is not reported as a patient whose scans are missing.
MASK_DIRECTORY = r"labels?\w*|masks?|seg\w*|pred\w*|gt|out|outputs?|results?"

# Directory name: (globs, reason). The directory is not searched if a sibling matches a glob.
# Output directories of release 0.1.0 have no ignore marker, so their subdirectories are listed.
_OUTPUT_RULE = (("*.json", "*.nii.gz", "volumes.csv"), "it is part of an earlier result")
_BIDS_RULE = (("sub-*", "rawdata"), "BIDS keeps it apart from the raw scans; pass it to use it")
SKIPPED_DIRECTORIES = {
    **dict.fromkeys(("probabilities", "uncertainty", "pictures"), _OUTPUT_RULE),
    **dict.fromkeys(("derivatives", "sourcedata"), _BIDS_RULE),
    "images_structural_unstripped": (("images_structural",), "the stripped scans were selected"),
    "automated_segm": (("images_structural",), "a corrected mask was selected, or it has no scans"),
}
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar")
# A plain regular expression for the names of files that are not passed to readers.
NON_IMAGE_FILENAME = (
    r"(?:licen[cs]e|readme|changes|citation|sha\d+sums|md5sums)\b.*"
    r"|.*\.(?:csv|tsv|txt|json|md|pdf|xlsx?|docx?|xml|ya?ml|toml|ini|log|html?|css|js|png|jpe?g"
    r"|bval|bvec|mat|tfm|np[yz]|pkl|py|ipynb|sh|sums|db|zip|tar|tgz|tar\.gz|7z|rar)"
)
