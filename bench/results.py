"""A figure of flashweld's beside its peer's, and the file of JSON lines that holds such figures."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    section: str
    work: str
    own: float
    peer: float
    peer_name: str
    unit: str

    @property
    def ratio(self) -> float:
        """How many times as fast as the peer flashweld is."""
        return self.own / self.peer if self.unit.endswith("/s") else self.peer / self.own

    def append_to(self, path: Path | None) -> None:
        if path:
            with path.open("a", encoding="utf-8") as file:
                print(json.dumps(asdict(self), ensure_ascii=False), file=file)

    def __str__(self) -> str:
        own, peer = (f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}" for value in (self.own, self.peer))
        return f"{self.ratio:6.2f}  {self.section}: {self.work}: {own} {self.unit}, {self.peer_name} {peer}"


def read_results(path: Path) -> list[Result]:
    """The last figure for each piece of work."""
    results = (Result(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines())
    return list({(result.section, result.work): result for result in results}.values())
