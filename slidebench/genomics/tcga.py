"""This module reads TCGA's barcodes and study codes."""

import re
from functools import lru_cache

# R turns the dashes into dots, and some pipelines into underscores.
_BARCODE = re.compile(
    r"(?<![A-Z0-9])TCGA(?P<mark>[-._])(?P<site>[A-Z0-9]{2})(?P=mark)(?P<patient>[A-Z0-9]{4})"
    r"(?![A-Z0-9])(?:(?P=mark)(?P<sample>\d\d)(?!\d))?",
    re.IGNORECASE,
)

CANCER_NAMES = {
    "ACC": "Adrenocortical Carcinoma",
    "BLCA": "Bladder Urothelial Carcinoma",
    "BRCA": "Breast Invasive Carcinoma",
    "CESC": "Cervical Carcinoma",
    "CHOL": "Cholangiocarcinoma",
    "COAD": "Colon Adenocarcinoma",
    "COADREAD": "Colorectal Adenocarcinoma",
    "DLBC": "Diffuse Large B-Cell Lymphoma",
    "ESCA": "Esophageal Carcinoma",
    "GBM": "Glioblastoma",
    "HNSC": "Head and Neck Squamous Cell Carcinoma",
    "KICH": "Chromophobe Renal Cell Carcinoma",
    "KIRC": "Clear Cell Renal Cell Carcinoma",
    "KIRP": "Papillary Renal Cell Carcinoma",
    "LAML": "Acute Myeloid Leukemia",
    "LGG": "Lower Grade Glioma",
    "LIHC": "Hepatocellular Carcinoma",
    "LUAD": "Lung Adenocarcinoma",
    "LUSC": "Lung Squamous Cell Carcinoma",
    "MESO": "Mesothelioma",
    "OV": "Ovarian Serous Cystadenocarcinoma",
    "PAAD": "Pancreatic Adenocarcinoma",
    "PCPG": "Pheochromocytoma and Paraganglioma",
    "PRAD": "Prostate Adenocarcinoma",
    "READ": "Rectal Adenocarcinoma",
    "SARC": "Sarcoma",
    "SKCM": "Cutaneous Melanoma",
    "STAD": "Stomach Adenocarcinoma",
    "TGCT": "Testicular Germ Cell Tumor",
    "THCA": "Thyroid Carcinoma",
    "THYM": "Thymoma",
    "UCEC": "Endometrial Carcinoma",
    "UCS": "Uterine Carcinosarcoma",
    "UVM": "Uveal Melanoma",
}


def _find(text: str) -> re.Match[str] | None:
    """Finds the last barcode of a path. Real patients' codes start with a digit or A, which tells
    them from a folder such as tcga_ov_test."""
    for found in reversed(list(_BARCODE.finditer(text))):
        is_folder = any(mark in text[found.end() :] for mark in "/\\")
        if not is_folder or found["patient"][0] in "0123456789Aa":
            return found
    return None


@lru_cache(maxsize=2**16)
def patient_barcode(text: str) -> str | None:
    """Returns the patient's part of a barcode anywhere in an ID or path, as TCGA spells it."""
    found = _find(text)
    return found and f"TCGA-{found['site']}-{found['patient']}".upper()


def is_barcode(text: str) -> bool:
    """Tells whether an ID holds a sample's barcode."""
    return bool((found := _find(text)) and found["sample"])


def sample_key(text: str) -> str:
    """Cuts a TCGA sample barcode or slide name to its 15 characters, since the vial letter differs
    between a tumour's slide and its DNA. Any other ID is unchanged."""
    found = _find(text)
    return f"{patient_barcode(text)}-{found['sample']}" if found and found["sample"] else text
