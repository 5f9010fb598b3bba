#!/usr/bin/python
"""Makes this machine's copies of Slurm's files follow slurm-miso's edits on the controller.

A copy that differs from the controller's in anything else is this machine's own, and is never overwritten.
"""

import base64
import hashlib
import tempfile
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

MARKER = b"by slurm-miso"


def content_of(path):
    return path.read_bytes() if path.exists() else None


def decide(file, present, wanted, has_managed_gpus):
    """Returns "keep", "follow" or "conflict"."""
    if present == wanted:
        return "keep"
    if MARKER in (present or b""):
        return "follow"
    if MARKER not in (wanted or b"") or (file["only_managed_nodes"] and not has_managed_gpus):
        return "keep"
    if present is None or hashlib.sha256(present).hexdigest() == file["site_sha256"]:
        return "follow"
    return "conflict"


def write(module, path, content):
    target = path.resolve()
    is_new = not target.exists()
    with tempfile.NamedTemporaryFile(dir=str(target.parent), delete=False) as draft:
        draft.write(content)
    module.atomic_move(draft.name, str(target))
    if is_new:
        target.chmod(0o644)


def main():
    module = AnsibleModule(
        argument_spec={
            "files": {"type": "list", "elements": "dict", "required": True},  # as `install --json` lists them
            "contents": {"type": "dict", "required": True},  # base64, for each file that the controller has
            "has_managed_gpus": {"type": "bool", "required": True},
            "to_be_edited": {"type": "list", "elements": "str", "default": []},  # only looks for conflicts in these
        },
        supports_check_mode=True,
    )
    files, contents, to_be_edited = (module.params[name] for name in ("files", "contents", "to_be_edited"))
    if not (Path(files[-1]["path"]).parent / "slurm.conf").exists():
        module.exit_json(changed=False, is_configless=True)

    updates, conflicts = [], []
    for file in files:
        path = Path(file["path"])
        wanted = base64.b64decode(contents[file["path"]]) if file["path"] in contents else None
        if file["path"] in to_be_edited:
            wanted = MARKER
        decision = decide(file, content_of(path), wanted, module.params["has_managed_gpus"])
        if decision == "conflict":
            conflicts.append(file["path"])
        elif decision == "follow":
            updates.append((path, wanted))
    if conflicts:
        module.fail_json(
            msg=f"{', '.join(conflicts)} differs from the controller's, so it is left as it is. "
            "Make the two the same, and run this again."
        )
    if to_be_edited:
        module.exit_json(changed=False, is_configless=False)

    if not module.check_mode:
        for path, content in updates:
            if content is not None:
                write(module, path, content)
        for path, content in updates:  # last, when no file refers to them
            if content is None:
                path.unlink()
    module.exit_json(changed=bool(updates), is_configless=False, paths=[str(path) for path, _ in updates])


if __name__ == "__main__":
    main()
