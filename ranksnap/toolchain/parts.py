"""The tools folder, as parts that are each replaced when what they are made from changes."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ranksnap.toolchain.cache import files_under, scratch


@dataclass(frozen=True)
class Part:
    name: str
    recipe: str
    """A digest of what the part is made from."""
    build: Callable[[Path], object]
    """Lays the part's files out in an empty folder, as they are to lie in the tools folder."""


class ToolsFolder:
    """Its writer holds `lock`. Readers need none, since each file is replaced in one step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._receipts = path / "share/parts"
        self.lock = self._receipts / "lock"

    def _receipt(self, name: str) -> tuple[str | None, list[str]]:
        try:
            receipt = json.loads((self._receipts / f"{name}.json").read_text())
        except (FileNotFoundError, ValueError):
            return None, []
        return receipt["recipe"], receipt["files"]

    def names(self) -> set[str]:
        return {receipt.stem for receipt in self._receipts.glob("*.json")}

    def has(self, part: Part) -> bool:
        recipe, files = self._receipt(part.name)
        return recipe == part.recipe and all((self.path / file).exists() for file in files)

    def install(self, part: Part) -> None:
        with scratch() as out:
            part.build(out)
            files = [str(file.relative_to(out)) for file in files_under(out)]
            for file in files:
                target = self.path / file
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.copy(out / file, target.with_name(f".{target.name}.new")), target)
        self.remove(part.name, keep=files)
        self._receipts.mkdir(parents=True, exist_ok=True)
        (self._receipts / f"{part.name}.json").write_text(json.dumps({"recipe": part.recipe, "files": files}))

    def remove(self, name: str, keep: list[str]) -> None:
        for file in self._receipt(name)[1]:
            if file not in keep:
                (self.path / file).unlink(missing_ok=True)
        (self._receipts / f"{name}.json").unlink(missing_ok=True)
