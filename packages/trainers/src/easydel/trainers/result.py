"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.text import Tokenizer


@dataclass(frozen=True, repr=False)
class TrainResult:
    model: EasyDeLBaseModule
    folder: Path
    step: int
    evaluation: dict[str, float]
    """The latest held-out figures, as metrics.jsonl has them. Empty with no held-out rows."""
    interrupted: int | bool | None
    """The signal, or True for the stop event, that ended the run early. Nothing is exported then."""
    tokenizer: Tokenizer | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    """The lines of metrics.jsonl, those of earlier starts included."""
    stopped_by: str | None = None
    """The callback that stopped the run, as in `Patience.on_evaluate`, or "the time limit". That step is exported."""

    @property
    def exit_status(self) -> int:
        """A shell's, for a process that a signal ended, so that no script takes such a run for a finished one."""
        return 128 + int(self.interrupted) if self.interrupted else 0

    def __repr__(self) -> str:
        last = next(({"loss": line["loss"]} for line in reversed(self.history) if line.get("loss") is not None), {})
        figures = [f"{name}={value:.4g}" for name, value in (last | self.evaluation).items() if name != "step"]
        ending = [f"{name}={value!r}" for name in ("interrupted", "stopped_by") if (value := getattr(self, name))]
        return f"TrainResult({', '.join([f'folder={str(self.folder)!r}', f'step={self.step}', *figures, *ending])})"
