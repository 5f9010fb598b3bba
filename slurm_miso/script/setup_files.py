"""The files that set up a shell's environment."""

import re

from slurm_miso.script.values import Value

# These are made to be sourced in every shell, and are too intricate to follow.
_OF_A_SITE_OR_TOOL = re.compile(
    r"/etc/(profile|bashrc|bash\.bashrc)|.*/etc/profile\.d/[^/]+|/etc/profile\.d/[^/]+|(.*/)?activate"
    r"|.*/(lmod|[Mm]odules)[^/]*/(.+/)?init/\w+|.*/spack/setup-env\.sh|.*/(GMXRC(\.bash)?|setvars\.sh|nvm\.sh)"
    r"|.*/\.cargo/env|.*/\.local/(share/\.\./)?bin/env"
)
PROFILES = (".bash_profile", ".bash_login", ".profile")  # a login shell reads the first that exists


def is_trusted(path: Value) -> bool:
    return bool(_OF_A_SITE_OR_TOOL.fullmatch(path.text))


def is_startup_file(path: Value) -> bool:
    return path.name in (".bashrc", *PROFILES)


def is_setup_file(path: Value) -> bool:
    return is_trusted(path) or is_startup_file(path)
