# The system's Python comes first, so that other users' jobs in the sandbox can run it too.
PYTHON ?= $(shell for p in /usr/bin/python3 python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
SLURM_PACKAGES = slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge gcc libc6-dev python3 python3-venv
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
BIN = .venv/bin

# Installs those of the Debian packages that are missing.
define need
	@missing=$$(for p in $(1); do dpkg-query -W -f='$${Status}' $$p 2>/dev/null | grep -q 'ok installed' || echo $$p; done); \
	if [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
		echo "Installing" $$missing; \
		$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$missing >/dev/null; \
	fi
endef

define venv
	@[ -n "$(PYTHON)" ] || { echo "slurm-miso needs Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv $(1)
endef

.PHONY: demo test test-frameworks lint benchmark setup packages

demo: setup
	$(BIN)/slurm-miso sandbox run -- python wrappers/demo.py

# The tests mostly wait for Slurm, so several share a core.
test: .venv/dev
	$(BIN)/pytest -q -n 4 -m 'not frameworks'

test-frameworks: .venv-frameworks/ready
	$(call need,gromacs)
	.venv-frameworks/bin/pytest -q -n 2 -m frameworks

lint: .venv/dev
	$(call need,shellcheck)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	shellcheck $(filter-out %.lua,$(wildcard prolog_epilog/*)) \
		wrappers/*.sh wrappers/*.sbatch .ci/run

benchmark: setup
	for name in scheduling speed latency fidelity; do $(BIN)/python -m tests.benchmarks.$$name || exit; done

setup: .venv/ready

packages:
	$(call need,$(SLURM_PACKAGES))

.venv/ready: pyproject.toml | packages
	$(call venv,.venv)
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: .venv/ready
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-frameworks/ready: pyproject.toml | packages
	$(call venv,.venv-frameworks)
	.venv-frameworks/bin/pip install -q -e '.[dev,frameworks]'
	touch $@
