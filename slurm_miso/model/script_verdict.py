"""What a node has found in the script of a job that asked for one GPU. It names lines, and quotes none."""

from msgspec import Struct


class ScriptVerdict(Struct, frozen=True, omit_defaults=True):
    """Each field is a clause that can follow "since", and is empty if the script passes."""

    why_not_repeatable: str = ""
    why_not_kept: str = ""
