"""A site's first configuration: the commented example, with its paths and GPUs filled in."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_miso import assets
from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError


def first_config(
    prefix: Path, spool: Path | None, gpus: Mapping[str, Sequence[int]], pool: Mapping[str, Sequence[int]] | None = None
) -> tuple[str, Config]:
    paths = {"spool": spool or prefix / "var/spool/slurm-miso"}
    if prefix != Path("/"):
        paths |= {key: prefix / getattr(Config(""), key).lstrip("/") for key in ("state_dir", "node_dir")}
    settings = {key: f"{key} = {json.dumps(str(path), ensure_ascii=False)}" for key, path in paths.items()}
    example = (assets.ETC / "slurm-miso.toml").read_text()
    text = re.sub(rf"(?m)^#?({'|'.join(settings)}) = .*", lambda line: settings[line[1]], example)
    text = (text.replace("#[pool]\n", f"[pool]\n{_rows(pool)}") if pool else text) + _rows(gpus)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as draft:
        draft.write(text)
        draft.flush()
        try:
            return text, load_config(Path(draft.name))
        except MisoError as error:
            raise MisoError(str(error).removeprefix(f"{draft.name}: ")) from error


def _rows(table: Mapping[str, Sequence[int]]) -> str:
    return "".join(f"{json.dumps(nodes)} = {list(indexes)}\n" for nodes, indexes in table.items())
