"""Downloads the episode files published with the LLaRP paper. They are Apple's, under its licence."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import httpx

from language_rearrangement.episodes.official import TRAINING_FILE
from llarp_base import storage
from llarp_base.errors import InputError, RunError

SOURCE = "https://github.com/apple/ml-llarp/raw/be7cbd3af35ce1a3f9a98fbd81505b77012ef745/datasets"
SHA256 = {
    "conditional_instructions.pickle": "ba2f176ac54e7fc2ed3981bbf4068afe2859c0c787608d17da9b769e32afbac8",
    "context.pickle": "1cc54abe57e783a655fafde347eae39137edb4adde187b2e44808bea16b9828b",
    "irrelevant_text.pickle": "6793dca99852e40f1612a75ca0335483a2ef2b423e0cd7e703128b08ba22d566",
    "multiple_objects.pickle": "5d3016049b7d245f072002197393853104d108e7be9853f6922bc908db137630",
    "multiple_rearrangements.pickle": "1072c8adb4d44d01ae9a4ac52142cd7e7b7ee552f049c120844a34e6795abb87",
    "new_scenes.pickle": "3f7653ea971e606fa61fb2a38cbb7f89bad9bc257cdadaaf1fba2136c03496c0",
    "novel_objects.pickle": "be8f052dc1730559676c4a495e4441d9ee0a336901af3aa6c8ea9766a6ce06ba",
    "referring_expressions.pickle": "451fc52485b6db47f3c7f3c4487f5a261b432f482e56b574bb2cf7422e2855d9",
    "rephrasing.pickle": "74f5c7699c67a8135339d6d9351b0397bcb6bd8824c5076923bca4a278612938",
    "spatial_relationships.pickle": "c7fc484a483f377cbdc824eabd2ff4846fb255f5399c9c27c4e51058836809c9",
    "train_validation.pickle": "32fc80038c8c71187889ac6ad98e7fcbbd1e89a146a2ab25c14b963f070fffaa",
    "train.pickle": "16d7087d2ac67b12a1bf2e10e98764a252193acfd1e2b77336535d1996856625",
}
_MOST_BYTES = 1 << 30
_TRIES = 4
_TIMEOUT = 60.0

Report = Callable[[int, int | None], None]
"""Is told the bytes so far, and of how many."""


def is_published(path: Path) -> bool:
    """Whether it is one of the official files, unchanged and under its own name."""
    return path.name in SHA256 and path.is_file() and _sha256(path) == SHA256[path.name]


def published_evaluation_files(folder: Path) -> list[Path]:
    """Those that `folder` has, going by their names."""
    return [folder / name for name in SHA256 if name != TRAINING_FILE and (folder / name).is_file()]


def download(name: str, source: str, folder: Path, report: Report) -> bool:
    """Returns False if the file was there already. What has arrived is kept for a later call."""
    path = folder / name
    partial = folder / f".{name}.partial"
    if path.exists():
        if not is_published(path):
            raise InputError(
                f"{path} exists and is not the published file. Move it away, or choose another out."
            )
        return False
    trouble = ""
    for _ in range(_TRIES):
        try:
            with storage.writing(partial):
                _fetch(f"{source.rstrip('/')}/{name}", partial, report)
                if _sha256(partial) == SHA256[name]:
                    partial.replace(path)
                    return True
                partial.unlink()
            trouble = "what arrived does not have the published SHA-256 sum"
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise InputError(f"source must be an http or https URL: {error}") from error
        except ImportError as error:
            raise InputError(f"your proxy needs another package: {error}") from error
        except httpx.HTTPStatusError as error:
            trouble = f"the server answered with status {error.response.status_code}"
        except httpx.RequestError as error:
            trouble = f"{type(error).__name__}: {error}"
    raise RunError(f"cannot download {name}: {trouble}. The same command goes on from any part that is kept.")


def _fetch(url: str, partial: Path, report: Report) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as response:
        if have and response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        have *= response.status_code == httpx.codes.PARTIAL_CONTENT
        coming = response.headers.get("Content-Length", "")
        total = have + int(coming) if coming.isdecimal() else None
        with partial.open("ab" if have else "wb") as file:
            for chunk in response.iter_bytes():
                have += file.write(chunk)
                report(have, total)
                if have > _MOST_BYTES:
                    return


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
