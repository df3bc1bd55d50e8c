"""`gemmc cache`."""

from pathlib import Path

from ..runtime.explain import spell_bytes
from ..storage.cache import MOST_ON_DISK, code_folder
from ..storage.folders import PARTIAL, cache_folder, files_in, is_caching
from ..tuning.records import tuning_folder


def describe_cache() -> str:
    rows = {
        "folder": str(cache_folder()) + ("" if is_caching() else " (not in use: GEMMC_CACHE=0)"),
        "code": f"{_contents(code_folder())}, of at most {spell_bytes(MOST_ON_DISK)}",
        "tuning": _contents(tuning_folder()),
    }
    return "\n".join(f"{label:8}{text}" for label, text in rows.items())


def clear_cache(with_tuning: bool) -> str:
    """Removes the cached code. Tuning results took minutes to make, so they go only when that is asked for."""
    lines = []
    for label, folder in {"code": code_folder(), **({"tuning": tuning_folder()} if with_tuning else {})}.items():
        lines.append(f"removed {label}: {_contents(folder)}")
        for path in files_in(folder):
            path.unlink(missing_ok=True)
    return "\n".join(lines)


def _contents(folder: Path) -> str:
    files = files_in(folder)
    count = sum(path.suffix != PARTIAL for path in files)
    return f"{count} {'entry' if count == 1 else 'entries'} in {spell_bytes(sum(s.st_size for s in files.values()))}"
