"""Versioned safetensors files."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.files import write_atomically


@dataclass(frozen=True)
class TensorFileFormat:
    """A file format, identified by the `format` and `version` fields of a safetensors header."""

    format: str
    version: str
    content_description: str  # names the content in error messages
    recovery_hint: str = ""  # appended to error messages
    older_versions: tuple[str, ...] = ()  # versions that can still be read

    def write(self, path: Path, tensors: dict[str, Tensor], **header: str) -> None:
        """Write `tensors` and the `header` fields atomically, creating missing directories."""
        header |= {"format": self.format, "version": self.version}
        contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        write_atomically(path, save(contiguous_tensors, header), parents=True)

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return copies of the tensors, and the header. Raise ProgripError if `path` has another format."""
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                names = file.keys()
                if header.get("format") != self.format:
                    raise self.create_error(path, f"does not hold {self.content_description}")
                if header.get("version") not in (self.version, *self.older_versions):
                    raise self.create_error(
                        path, f"holds {self.content_description} for a newer ProGRIP (format {header.get('version')})"
                    )
                return {name: file.get_tensor(name).clone() for name in names}, header
        except (OSError, SafetensorError) as error:
            raise self.create_error(path, f"cannot be read: {error}") from error

    def read_tensor_names(self, path: Path) -> list[str]:
        """Return the names of the tensors in `path`, or none if it does not exist."""
        return list(self.read(path)[0]) if path.exists() else []

    def create_error(self, path: Path, reason: str) -> ProgripError:
        """Create an error from `path`, the first line of `reason` and the recovery hint."""
        return ProgripError(". ".join(filter(None, [f"{path} {reason.splitlines()[0]}", self.recovery_hint])))


def add_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Prepend `prefix` and a slash to each name."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def extract_prefixed_tensors(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that `add_key_prefix` gave `prefix`, under their original names."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
