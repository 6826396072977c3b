"""A plugin may use these parts of the core. docs/plugins.md describes them. None imports torch."""

from slidebench.cache.keys import digest_of, key_of
from slidebench.cache.store import Cache, Namespace
from slidebench.cohort.table import normalise_name, read_table
from slidebench.errors import abbreviate, attempt_all, suggest
from slidebench.files import write_bytes
from slidebench.genomics.genes import accessions
from slidebench.models.hub import MissingHubFile, file_size, hub_file
from slidebench.parallel import core_count
from slidebench.stats.cox import PartialLikelihood, RiskSets
from slidebench.stats.metrics import row_aurocs
from slidebench.terminal import log, progress

__all__ = [
    "Cache",
    "MissingHubFile",
    "Namespace",
    "PartialLikelihood",
    "RiskSets",
    "abbreviate",
    "accessions",
    "attempt_all",
    "core_count",
    "digest_of",
    "file_size",
    "hub_file",
    "key_of",
    "log",
    "normalise_name",
    "progress",
    "read_table",
    "row_aurocs",
    "suggest",
    "write_bytes",
]
