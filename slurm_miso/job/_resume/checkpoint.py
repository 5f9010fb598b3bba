"""The file that holds a training's state. It is read from a mapping, so a resume keeps no second copy of any tensor."""

from __future__ import annotations

import glob
import inspect
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any, Callable

from slurm_miso import job
from slurm_miso.job._resume import pickling, ranks
from slurm_miso.job._resume.checksums import address_of
from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch

# Format 1 has no "format" key, and holds only what the program named. Format 2 has all ranks in one file.
FORMAT = 3
_CAN_MAP = IS_INSTALLED and "mmap" in inspect.signature(torch.load).parameters  # from PyTorch 2.1
_ADOPTED_LATER = ("changes", "parts", "gradients")


class Checkpoint(pickling.Adopter):
    """This rank's part of a checkpoint. The tensors under `_ADOPTED_LATER` are still in the file."""

    def __init__(self, path: Path) -> None:
        self._devices: dict[int, str] = {}
        self._adopted: dict[int, Any] = {}  # by the address of a storage in the file, the one that the program has
        self._is_fresh: set[int] = set()
        stored = self._read(path)
        self.format: int = stored.get("format", 1)
        if self.format > FORMAT:
            sys.exit(f"slurm-miso: {path} is from a newer slurm-miso. Upgrade this one, or its vendored copy.")
        state = self._own_part(path, stored) if self.format > 1 else stored
        self.state = {key: it if key in _ADOPTED_LATER else self.adopt_all(it) for key, it in state.items()}
        if self.format > 1:
            self.state["format"] = self.format

    def _read(self, path: Path) -> dict[str, Any]:
        """A checkpoint may hold any object, so loading one can run any code."""
        if not job._is_own(path):
            job._stop(f"its checkpoint belongs to another user: {path}")
        options = {"mmap": True} if _CAN_MAP else {}
        try:
            if IS_INSTALLED:
                stored: dict[str, Any] = torch.load(str(path), self._note_device, weights_only=False, **options)
            else:
                stored = pickle.loads(path.read_bytes())
        except Exception as error:  # unpickling raises anything
            job._stop(f"its checkpoint cannot be read ({type(error).__name__}: {str(error)[:80]}): {path}")
        return stored

    def _note_device(self, storage: Any, location: str) -> Any:
        is_available = not location.startswith("cuda") or torch.cuda.is_available()
        self._devices[storage.data_ptr()] = location if is_available else "cpu"
        return storage

    def _own_part(self, path: Path, stored: dict[str, Any]) -> dict[str, Any]:
        saved_ranks = len(stored["ranks"])
        if ranks.count() > saved_ranks or (ranks.count() < saved_ranks and job._is_same_job()):
            job._stop(f"it has {ranks.count()} ranks, and its checkpoint has {saved_ranks}")
        part = stored["ranks"][ranks.own()]
        return self._read(path.with_name(part)) if isinstance(part, str) else part

    def adopt(self, tensor: Any) -> Any:
        """A copy on the device that it was saved from. Tensors that shared memory share it again."""
        address = address_of(tensor)
        if not address:
            adopted = tensor.detach().to(self._device_of(tensor), copy=True)
        else:
            storage = self._storage_for(tensor.untyped_storage())
            adopted = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            adopted.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            adopted = adopted.conj() if tensor.is_conj() else adopted
        if isinstance(tensor, torch.nn.Parameter) and not isinstance(adopted, torch.nn.Parameter):
            adopted = torch.Tensor._make_subclass(type(tensor), adopted)
        vars(adopted).update(vars(tensor))
        return adopted.requires_grad_(tensor.requires_grad)

    def _device_of(self, tensor: Any) -> Any:
        """For a sparse or an empty tensor, or one of a subclass."""
        dense = tensor._values() if tensor.layout is torch.sparse_coo else tensor
        try:
            return self._devices.get(dense.untyped_storage().data_ptr(), tensor.device)
        except (RuntimeError, NotImplementedError):  # it has no storage
            return tensor.device

    def _storage_for(self, stored: Any) -> Any:
        address = stored.data_ptr()
        if address not in self._adopted or self._adopted[address].nbytes() != stored.nbytes():
            self._adopted[address] = torch.UntypedStorage(stored.nbytes(), device=self._devices.get(address, "cpu"))
            self._is_fresh.discard(address)
        if address not in self._is_fresh:
            self._adopted[address].copy_(stored)
            self._is_fresh.add(address)
        return self._adopted[address]

    def note_copy(self, stored: Any, target: Any) -> None:
        """A `state_dict` that holds the same tensor can then be given the program's own memory."""
        if address_of(stored) and address_of(target) and _fills_its_storage(stored) and _fills_its_storage(target):
            self._adopted[address_of(stored)] = target.untyped_storage()
            self._is_fresh.add(address_of(stored))

    def begin_again(self) -> None:
        """The program may have changed what it adopted. The next adoption fills the same memory anew."""
        self._is_fresh.clear()

    def adopt_all(self, value: Any) -> Any:
        """A copy of the value, with each tensor in it adopted."""
        return pickling.unpickled(pickling.Pickler({}).pickled(value), lambda path: pickling.MISSING, self)[0]

    def close(self) -> None:
        """Ends the mapping, since the next save replaces the file."""
        self.state.clear()
        self._adopted.clear()


def _fills_its_storage(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes())


def write(path: Path, state: dict[str, Any], prepare: Callable[[], None] = lambda: None) -> None:
    """Each further rank writes a file of its own, which counts once the first rank's file names it.

    That file is written only if `prepare` has succeeded on every rank.
    """
    name = f"{path.name}.rank{ranks.own()}-{uuid.uuid4().hex[:8]}"
    failure = None
    try:
        prepare()
        if ranks.own():
            _dump(state, path.with_name(name))
    except Exception as error:  # the other ranks must hear of it before it is raised
        failure = error
    names = ranks.from_each(None if failure else name)
    if None in names:
        raise failure or RuntimeError("another rank could not save")
    if ranks.own() == 0:
        _dump({"format": FORMAT, "ranks": [state, *names[1:]]}, path)
        for file in files_of_further_ranks(path):
            if file.name not in names:
                file.unlink()


def _dump(content: dict[str, Any], path: Path) -> None:
    with job.atomic_path(path) as draft:
        if IS_INSTALLED:
            torch.save(content, draft)
        else:
            draft.write_bytes(pickle.dumps(content, protocol=4))


def files_of_further_ranks(path: Path) -> list[Path]:
    """With the drafts of a save that was killed."""
    return list(path.parent.glob(f"*{glob.escape(path.name)}.rank*"))
