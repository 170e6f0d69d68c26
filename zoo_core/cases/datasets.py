"""The registry of public datasets: their case ID patterns and label conventions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dataset:
    """One release, or one kind of visit, of a public dataset."""

    name: str
    # A regular expression for the case ID at the start of a file name. Group 1 is the patient and
    # group 2 the visit. Without groups, the whole ID is the patient.
    id: str
    convention: str | None = None
    before_2023: bool = False  # if True, a mask with a 4 and no 3 follows brats2021
    # The image shape in ascending order, which separates releases with the same IDs.
    sorted_shape: tuple[int, int, int] | None = None
    warning: str | None = None
    # Other locations of the reference, in order of preference, relative to the case directory.
    mask_paths: tuple[str, ...] = ()
    # The convention of a later release with the same IDs, recognised by a label only it has.
    later_convention: str | None = None


_TREATED = "This is a post-treatment scan; a model of pre-operative tumours may be wrong on it."
_UPENN = ("../../images_segm/{id}_segm", "../../automated_segm/{id}_automated_approx_segm")
_MNI = (182, 182, 218)

BIDS = Dataset("BIDS", r"(sub-[a-z0-9]+)(?:_(ses-[a-z0-9]+))?(?=_|$)")

# The first row that matches wins.
DATASETS = (
    Dataset("BraTS 2021", r"BraTS2021_\d+", "brats2021", True),
    Dataset("BraTS 2020", r"BraTS20_(?:Training|Validation|Testing)_\d+", "brats2021", True),
    Dataset("BraTS 2017-19", r"BraTS1[789]_[a-z0-9]+_[a-z0-9]+_\d+", "brats2021", True),
    Dataset("BraTS 2015", r"(BraTS_(?:2013|tcia)_pat\d+)_(\d+)", "brats2015", True),
    Dataset("BraTS 2024", r"(BraTS-GLI-\d+)-(1\d\d)", "brats2024", warning=_TREATED),
    Dataset("BraTS 2024", r"(BraTS-GLI-\d+)-(\d+)", "brats2024", False, _MNI, _TREATED),
    Dataset("BraTS-PED", r"(BraTS-PED-\d+)-(\d+)", "brats2023", later_convention="brats2024-ped"),
    Dataset("BraTS-MET", r"(BraTS-MET-\d+)-(\d+)", "brats2023", later_convention="brats2024"),
    Dataset("BraTS 2023", r"(BraTS-(?:GLI|SSA|MEN)-\d+)-(\d+)", "brats2023"),
    Dataset("UPENN-GBM", r"(UPENN-GBM-\d+)_(1\d)", "brats2021", True, mask_paths=_UPENN),
    Dataset("UPENN-GBM", r"(UPENN-GBM-\d+)_(2\d)", "brats2021", True, None, _TREATED, _UPENN),
    Dataset("UCSF-PDGM", r"(UCSF-PDGM-\d+)_(FU\d+d)", "brats2021", True, warning=_TREATED),
    Dataset("UCSF-PDGM", r"UCSF-PDGM-\d+", "brats2021", True),
    Dataset("TCGA", r"TCGA-[a-z0-9]{2}-[a-z0-9]{4}", "brats2021", True),
    Dataset("FeTS", r"FeTS(?:21|2022)_(?:[a-z]+_)?\d+", "brats2021", True),
    Dataset("MU-Glioma-Post", r"(PatientID_\d{4})_(Timepoint_\d+)", "brats2024", warning=_TREATED),
    Dataset("UCSD-PTGBM", r"(UCSD-PTGBM-\d+)_(\d+)", warning=_TREATED),
    Dataset("RHUH-GBM", r"(RHUH-\d{4})_(0)"),
    Dataset("RHUH-GBM", r"(RHUH-\d{4})_([1-9])", warning=_TREATED),
    BIDS,
)
