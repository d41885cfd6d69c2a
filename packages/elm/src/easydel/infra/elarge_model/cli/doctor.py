"""`easydel doctor`: what is installed, and whether it works."""

import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, entry_points, version

from easydel.infra.etils.terminal import say
from easydel.infra.factory import registry

_PARTS = ("etils", "factory", "elm", "kernels", "models", "hypergraph", "inference", "trainers")
_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "eformer"),
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-triton", "triton", "libtpu"),
)
_PROBE_SECONDS = 120
_PROBE = "import jax; d = jax.devices(); print(f'{len(d)} x {d[0].device_kind} ({d[0].platform})')"


def report() -> int:
    """Prints the report. The status is 1 if something is broken; a part that is merely absent isn't."""
    rows = {"python": f"{platform.python_version()} ({sys.executable})"}
    rows |= {f"easydel-{part}": _version(f"easydel-{part}") or "not installed" for part in _PARTS}
    rows |= {name: found for name in _LIBRARIES if (found := _version(name))}
    rows["model types"] = ", ".join(registry.model_types()) or "none"
    rows["more commands"] = ", ".join(sorted(entry_points(group="easydel.commands").names)) or "none"
    problems = []
    try:
        rows["devices"] = _devices() if "jax" in rows else "unknown: jax is not installed"
    except OSError as error:
        problems.append(f"JAX can't list its devices: {error}")
    if upstream := _version("easydel"):
        problems.append(
            f"PyPI's easydel {upstream} is installed too, and the two clash over the `easydel` import name. "
            "Run `pip uninstall easydel` and reinstall these packages, or use a new environment."
        )
    for name, value in rows.items():
        say(f"{name:<20}{value}")
    for problem in problems:
        say(f"error: {problem}", file=sys.stderr)
    return int(bool(problems))


def try_kernels() -> int:
    """The status is 1 if a kernel is wrong, or fails, or brings down the process that runs it."""
    if not _version("easydel-kernels"):
        raise ImportError("`easydel doctor --kernels` needs the easydel-kernels package, which is not installed")
    if (status := subprocess.run([sys.executable, "-P", "-m", "easydel.kernels"]).returncode) < 0:
        raise OSError(f"The kernel after the last one listed ended its process with signal {-status}.")
    return int(bool(status))


def _version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _devices() -> str:
    """Asks another process, since a broken driver can crash or hang the one that starts it."""
    command = [sys.executable, "-P", "-c", _PROBE]  # Without -P, a file in the working folder could hide a module.
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"no answer in {_PROBE_SECONDS} s") from None
    if probe.returncode:
        raise OSError(probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}")
    return probe.stdout.strip()
