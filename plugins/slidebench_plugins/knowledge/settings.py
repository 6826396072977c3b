"""These options say where knowledge comes from, and which models embed it."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from slidebench.plugin.interface import Options
from slidebench_plugins.knowledge import PROTEIN_OPTIONS, TEXT_OPTIONS


class Settings(Options):
    model_config = ConfigDict(strict=False)  # So that a text is a path.

    functions: Path | None = None
    sequences: Path | None = None
    descriptions: Path | None = None
    llm: str | None = Field(default=None, min_length=1)
    llm_url: str | None = None
    share_patients: bool = TEXT_OPTIONS["share_patients"]
    text_model: str = Field(default=TEXT_OPTIONS["text_model"], min_length=1)
    shuffle_descriptions: bool = TEXT_OPTIONS["shuffle_descriptions"]
    protein_model: str = Field(default=PROTEIN_OPTIONS["protein_model"], min_length=1)
    protein_window: int = Field(default=PROTEIN_OPTIONS["protein_window"], ge=1)

    @field_validator("functions", "sequences", "descriptions")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("llm_url")
    @classmethod
    def _is_plain_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give an address such as http://localhost:8000/v1")
        if parts.username or parts.password:
            raise ValueError("put the key in SLIDEBENCH_LLM_KEY, and not in the address")
        return url

    @model_validator(mode="after")
    def _endpoint_has_model(self) -> Self:
        if self.llm_url and not self.llm:
            raise ValueError("llm_url needs the model's name too: add `--set llm=NAME`")
        return self
