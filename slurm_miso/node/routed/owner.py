"""Drops root's rights for good."""

import os
import pwd


def become(uid: int) -> None:
    """Import all that you need first: the owner may not be able to read our installation."""
    if os.geteuid() != uid:
        user = pwd.getpwuid(uid)
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(uid)
