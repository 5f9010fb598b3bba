"""Handles on HDF5, LMDB and CSV files that the loop has made, and that their own classes cannot pickle."""

from __future__ import annotations

import csv
import gc
import importlib
import io
from typing import Any, Collection

from slurm_miso.job._resume import kinds

_HDF5 = ("h5py._hl.files.File", "h5py._hl.group.Group", "h5py._hl.dataset.Dataset")
_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")


def is_closed_hdf5(value: Any) -> bool:
    return kinds.full_name(type(value)) in _HDF5 and not value.id.valid


def is_open_csv_writer(value: Any) -> bool:
    """A program that makes it at its first row writes the header then, and must not make it again."""
    file = _file_of(value.writer if type(value) is csv.DictWriter else value)
    return file is not None and not file.closed


def _file_of(writer: Any) -> Any:
    if kinds.full_name(type(writer)) != "_csv.writer":
        return None
    owners = (getattr(it, "__self__", None) for it in gc.get_referents(writer))  # it holds the file's `write`
    return next((it for it in owners if isinstance(it, io.IOBase)), None)


def reduced(value: Any) -> Any:
    """How a pickle makes the handle again, or NotImplemented."""
    name = kinds.full_name(type(value))
    if name in _HDF5 and value.id.valid and value.file.mode == "r" and value.file.driver == "sec2":
        inner_path = None if name == _HDF5[0] else value.name
        return _open_hdf5, (value.file.filename, value.file.swmr_mode, inner_path)
    if name == "_csv.writer" and is_open_csv_writer(value):
        return _csv_writer, (_file_of(value), {it: getattr(value.dialect, it) for it in _DIALECT})
    if type(value) is csv.DictWriter:
        attributes = {**vars(value), "fieldnames": list(value.fieldnames)}  # often a dict's keys
        return object.__new__, (csv.DictWriter,), attributes
    return NotImplemented


def _open_hdf5(path: str, swmr: bool, inner_path: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r", swmr=swmr)
    return file if inner_path is None else file[inner_path]


def _csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    return csv.writer(file, **dialect)


def only_opens_lmdb(changed: Collection[Any]) -> bool:
    """Whether an object's new attributes are a read-only LMDB and its transactions, and nothing else.

    A process may open an LMDB only once, so a resumed run leaves that to the object, which is as it was at first.
    """
    environments = [it for it in changed if _is_of_lmdb(it, "Environment")]
    transactions = [it for it in changed if _is_of_lmdb(it, "Transaction")]
    if not environments or len(environments) + len(transactions) < len(changed):
        return False
    try:
        return all(it.flags()["readonly"] for it in environments)
    except importlib.import_module("lmdb").Error:  # closed
        return False


def _is_of_lmdb(value: object, name: str) -> bool:
    kind = type(value)
    return kind.__name__ == name and kind.__module__.partition(".")[0] in ("builtins", "lmdb")
