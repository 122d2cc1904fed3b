"""The request for one file's conversion, and the record of its outcome."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import progrip_core
from progrip_core.languages.registry import DEFAULT_LANGUAGE
from progrip_core.settings import Settings

from ..options import BuildOptions

_FINGERPRINT_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True)
class ConversionConfig:
    """Everything except the input that determines the outputs."""

    settings: Settings
    options: BuildOptions
    format: str
    preview: bool
    max_triangles: int | None = None
    language: str = DEFAULT_LANGUAGE

    def compute_fingerprint(self) -> str:
        """Hash the version, the weights and this configuration, except its device, format and preview."""
        bundled_paths = sorted(Path(progrip_core.__file__).parent.glob("weights/*.safetensors"))
        weights_paths = [Path(self.settings.weights)] if self.settings.weights else bundled_paths
        weights_digests = [compute_file_digest(path) for path in weights_paths]
        settings = asdict(self.settings) | {"device": None, "weights": weights_digests}
        serialized = json.dumps(
            [progrip_core.__version__, settings, asdict(self.options), self.max_triangles, self.language]
        )
        return hashlib.sha256(serialized.encode()).hexdigest()[:_FINGERPRINT_LENGTH]


@dataclass
class ConversionRecord:
    """One file's entry in report.json, whose keys are these field names. The batch documentation defines them."""

    input: str
    output: str
    status: Literal["converted", "failed"] = "failed"
    error: str | None = None
    parts: int = 0
    copies: int = 0
    faces_before: int = 0
    faces_after: int = 0
    size: float = 0.0
    worst_error: float | None = None
    tolerance: float | None = None
    near_misses: list[dict[str, Any]] = field(default_factory=list)
    patterns: list[dict[str, Any]] = field(default_factory=list)
    language: str = DEFAULT_LANGUAGE
    scores: dict[str, float] = field(default_factory=dict)  # of another language's program: its iou or distance
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    recipe: str = ""  # the fingerprint of the ConversionConfig
    read: dict[str, list[int] | None] = field(default_factory=dict)  # the signature of each input file
    written: dict[str, str] = field(default_factory=dict)  # the digest of each output file


@dataclass(frozen=True)
class ConversionJob:
    """One file to convert."""

    input_path: str
    output_stem: str  # relative to the output directory, without an extension
    staging_directory: str  # created by the job, and holds its outputs until they are published
    config: ConversionConfig
    timeout_seconds: float

    @property
    def output_filename(self) -> str:
        """The converted model's path, relative to the output directory."""
        return f"{self.output_stem}.{self.config.format}"

    @property
    def program_filename(self) -> str:
        """The program's path, relative to the output directory."""
        language = self.config.language
        return f"{self.output_stem}.progrip" if language == DEFAULT_LANGUAGE else f"{self.output_stem}.{language}.txt"

    def create_failure_record(self, message: str) -> ConversionRecord:
        """Return the record of this job having failed."""
        return ConversionRecord(self.input_path, self.output_filename, error=message, language=self.config.language)

    def to_json(self) -> str:
        """Serialize the job as one line."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ConversionJob":
        """Deserialize the output of `to_json`."""
        fields = json.loads(text)
        config_fields = fields.pop("config")
        settings = Settings(**config_fields.pop("settings"))
        options = BuildOptions(**config_fields.pop("options"))
        return cls(config=ConversionConfig(settings, options, **config_fields), **fields)


def get_file_signature(path: str | Path) -> list[int] | None:
    """Return [size in bytes, modification time in nanoseconds], or None if the file is inaccessible."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def get_file_size(path: str | Path) -> int:
    """Return the size in bytes, or 0 if the file is inaccessible."""
    signature = get_file_signature(path)
    return signature[0] if signature else 0


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_preview_filename(output_filename: str) -> str:
    """Return the name of the preview image that belongs to a converted model."""
    return f"{output_filename.rpartition('.')[0]}.preview.png"
