"""Finds out which of our lines Slurm's configuration has lost, as when a site's own slurm.conf comes back."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import LICENCE, Drift
from slurm_miso.slurm.conf_files import ConfFile

_KEPT_S = 10  # an included file may have changed
_LOADS_OURS = re.compile(r'(?m)^(?!\s*--).*dofile\b.*/job_submit\.lua"')


class DriftReader:
    def __init__(self) -> None:
        self._stamp: object = None
        self._stale_s = float("-inf")
        self._file_has_gate = True

    def read(self, settings: Mapping[str, str], *, has_licence: bool) -> Drift:
        path = Path(settings.get("SLURM_CONF", ""))
        return Drift(
            lacks_gate=not (has_licence and _has(settings.get("GresTypes", "mig"), "mig")),
            will_lack_gate=not self._has_gate_in(path),
            lacks_submit_plugin=not (_has(settings.get("JobSubmitPlugins", "lua"), "lua") and _loads_ours(path)),
        )

    def _has_gate_in(self, path: Path) -> bool:
        """A file that cannot be read here says nothing."""
        with suppress(MisoError, OSError):
            stamp = path.stat().st_mtime_ns
            if stamp != self._stamp or time.monotonic() > self._stale_s:
                self._stamp, self._stale_s = stamp, time.monotonic() + _KEPT_S
                conf = ConfFile(path)
                self._file_has_gate = _has(conf.value("Licenses"), LICENCE) and _has(conf.value("GresTypes"), "mig")
        return self._file_has_gate


def _has(listed: str, name: str) -> bool:
    return name in re.findall(r"[\w.@-]+", listed.lower())


def _loads_ours(slurm_conf: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(_LOADS_OURS.search(slurm_conf.with_name("job_submit.lua").read_text(errors="replace")))
    return True
