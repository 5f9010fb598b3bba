"""What slurm.conf and gres.conf say about each node's GRES."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from slurm_miso.slurm.conf_files import ConfFile, Line, nodes_of
from slurm_miso.slurm.gres_syntax import counts_of, files_of, minor_in


class GresConf:
    """slurm.conf and gres.conf, read node by node."""

    def __init__(self, conf: ConfFile, gres: ConfFile) -> None:
        self.conf, self.gres = conf, gres
        self.gres_of: dict[str, str] = {}
        default = ""
        for line in conf.node_lines():
            if line.pairs["nodename"].upper() == "DEFAULT":
                default = line.pairs.get("gres", default)
            else:
                self.gres_of |= dict.fromkeys(nodes_of(line), line.pairs.get("gres", default))
        self._named = [(line, frozenset(nodes_of(line))) for line in gres.lines]

    @classmethod
    def read(cls, slurm_conf: Path, texts: Mapping[Path, str] | None = None) -> Self:
        return cls(ConfFile(slurm_conf, texts), ConfFile(slurm_conf.with_name("gres.conf"), texts))

    def texts(self) -> dict[Path, str]:
        return self.gres.texts() | self.conf.texts()  # slurm.conf goes last: it refers to the other

    def lines_for(self, node: str, name: str | None = None) -> list[Line]:
        lines = (line for line, nodes in self._named if not nodes or node in nodes)
        return [line for line in lines if name in (None, line.pairs.get("name", "").lower())]

    def gpus(self, node: str) -> dict[str, int]:
        return counts_of(self.gres_of.get(node, ""), "gpu")

    def gpu_files(self, node: str) -> dict[str, Line]:
        lines = self.lines_for(node, "gpu") if self.gpus(node) else ()
        return {file: line for line in lines for file in files_of(line.pairs.get("file", ""))}

    def autodetect(self, node: str) -> str:
        """A node's own setting takes precedence over the global one."""
        lines = sorted(self.lines_for(node), key=lambda line: "nodename" in line.pairs)
        found = [line.pairs["autodetect"].lower() for line in lines if "autodetect" in line.pairs]
        return found[-1] if found else "off"

    def detects_with_nvml(self, node: str) -> bool:
        """`full` tries NVML first."""
        return self.autodetect(node) in ("nvml", "full")

    def gpu_minors(self, node: str) -> list[int | None]:
        """The node's GPUs as Slurm numbers them. Empty if only AutoDetect names them.

        That is by their type's place in the node's Gres=, and then as gres.conf lists them. AutoDetect sorts them.
        """
        types = [kind.lower() for kind in self.gpus(node)]
        listed = [(minor_in(file), it.pairs.get("type", "").lower()) for file, it in self.gpu_files(node).items()]
        if self.autodetect(node) != "off":
            return sorted((minor for minor, _ in listed), key=lambda minor: minor or 0)
        listed.sort(key=lambda it: types.index(it[1]) if it[1] in types else len(types))
        return [minor for minor, _ in listed]
