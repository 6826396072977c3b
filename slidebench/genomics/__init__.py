"""This package reads alterations and gene panels from cBioPortal studies."""
