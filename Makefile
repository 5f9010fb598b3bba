# The system's Python comes first, so that other users' jobs in the sandbox can run it too.
PYTHON ?= $(shell for p in /usr/bin/python3 /usr/bin/python3.11 python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
SLURM_PACKAGES = slurmctld slurmd slurm-client slurm-wlm-basic-plugins libslurm-dev munge gcc libc6-dev python3 python3-venv
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
ACCOUNTING_PACKAGES = slurmdbd slurm-wlm-mysql-plugin mariadb-server
TRIXIE = tests/slurm/trixie
BIN = .venv/bin
CONSTRAINTS = tests/constraints.txt

# Installs those of the Debian packages that are missing.
define need
	@missing=$$(for p in $(1); do dpkg-query -W -f='$${Status}' $$p 2>/dev/null | grep -q 'ok installed' || echo $$p; done); \
	if [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
		echo "Installing" $$missing; \
		$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends $$missing >/dev/null; \
	fi
endef

define venv
	@[ -n "$(PYTHON)" ] || { echo "slurm-miso needs Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv $(1)
endef

.PHONY: deb rpm test-packages demo demo-routing test-routing benchmark-routing test test-slurm test-faults test-frameworks test-accounting test-pyslurm test-cluster test-gpu gpu-wheels test-browser oracle soak lint manual benchmark constraints setup packages

demo: setup
	$(BIN)/slurm-miso sandbox run --pool -- python wrappers/demo.py

# For this machine's Python and Slurm. REQUIREMENTS, SLURM_INCLUDE and RELEASE are explained in docs/install.md.
deb rpm:
	PYTHON=$(PYTHON) packaging/build.sh $@

# Routing needs Slurm 23.02 or later. Where the system's is older, this runs Python in the Debian 13 of test-pyslurm.
define python_on_recent_slurm
	@if $(BIN)/python -c 'from slurm_miso.install.gpus.inventory import slurmd_release; exit(slurmd_release() < (23, 2))'; \
	then $(BIN)/python $(1); \
	else $(MAKE) build/trixie/ready && $(SUDO) $(TRIXIE)/enter.sh build/trixie python $(1); fi
endef

demo-routing: setup
	$(call python_on_recent_slurm,wrappers/demo_routing.py)

benchmark-routing: setup
	$(call python_on_recent_slurm,-m tests.benchmarks.routing)

OTHER_SUITES = faults or frameworks or accounting or pyslurm or browser or packages or gpu or vm

# All that needs no Slurm, and a few whole stories on a real one.
test: .venv/dev
	$(BIN)/pytest -q -n 3 --dist worksteal -m '(core or not slurm) and not ($(OTHER_SUITES))'

# These tests mostly wait for Slurm, so several share a core.
SLURM_TESTS = tests
test-slurm: .venv/dev
	$(call need,ruby patch)
	$(BIN)/pytest -q -n 5 --dist worksteal -m 'slurm and not (core or $(OTHER_SUITES))' $(SLURM_TESTS)

test-faults: .venv/dev
	$(BIN)/pytest -q -n 4 -m faults

FRAMEWORK_TESTS = frameworks
test-frameworks: .venv-frameworks/ready
	$(call need,gromacs)
	.venv-frameworks/bin/pytest -q -n 2 -m '$(FRAMEWORK_TESTS)'

test-accounting: .venv/dev
	$(call need,$(ACCOUNTING_PACKAGES))
	$(BIN)/pytest -q -n 2 -m accounting

# A second release of Slurm, 24.11, with pyslurm. Both live in a Debian 13 under build/, and that needs root.
test-pyslurm: build/trixie/ready
	$(SUDO) $(TRIXIE)/enter.sh build/trixie pytest -q -n 2 tests/slurm/test_*contract.py tests/slurm/test_accounting.py tests/slurm/install/test_guide.py tests/slurm/install/test_dedicated_gpus.py

test-routing: build/trixie/ready
	$(SUDO) $(TRIXIE)/enter.sh build/trixie pytest -q -n 2 --dist worksteal tests/slurm/test_routing*.py

# Four virtual machines with systemd, cgroups, NFS and the newest Slurm that Debian has. Building them needs root.
VM_TESTS = tests/vm
test-cluster: .venv/dev build/vm/ready
	$(call need,e2fsprogs)
	$(SUDO) $(BIN)/pytest -v --durations=0 -m vm $(VM_TESTS)

test-packages: .venv/dev
	$(call need,rpm binutils)
	$(BIN)/pytest -q -n 2 -m packages

# On an idle GPU, with a Python that has PyTorch. It changes no setting, and needs no other target.
GPU_PYTHON = python3
test-gpu:
	$(GPU_PYTHON) tests/gpu/run.py

# What test-gpu needs on a machine that has no network: take build/gpu-wheels along.
GPU_PYTHON_VERSION = 3.12
gpu-wheels: setup
	$(BIN)/python tests/gpu/run.py --wheels-for $(GPU_PYTHON_VERSION)

test-browser: .venv/dev
	$(call need,chromium)
	$(BIN)/pytest -q -m browser

oracle: .venv/dev
	$(call need,$(ACCOUNTING_PACKAGES))
	$(BIN)/python -m tests.oracle

soak: .venv/dev
	$(BIN)/python -m tests.protocol.soak

lint: .venv/dev
	$(call need,shellcheck)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	shellcheck $(filter-out %.lua %.c,$(wildcard prolog_epilog/*)) \
		wrappers/*.sh wrappers/*.sbatch packaging/*.sh $(TRIXIE)/*.sh tests/vm/build.sh tests/vm/site/usr/local/*bin/* .ci/run

manual: setup
	$(BIN)/python -m slurm_miso.cli.manual --man build/man/man1 --markdown docs/commands.md

benchmark: setup .venv-frameworks/ready benchmark-routing
	for name in scheduling site resizable speed latency fidelity scale replay advise unchanged watching; do $(BIN)/python -m tests.benchmarks.$$name || exit; done
	for name in snapshot first_lines; do .venv-frameworks/bin/python -m tests.benchmarks.$$name || exit; done

# Lets the tests install today's newest libraries. PyTorch is left out because pyproject.toml pins it.
constraints: | packages
	$(call venv,--clear build/newest)
	build/newest/bin/pip install -q -e '.[dev,frameworks]'
	echo '# The newest releases that the tests may install. `make constraints` writes this file.' >$(CONSTRAINTS)
	build/newest/bin/pip freeze --exclude-editable --exclude torch | sed 's/==/<=/' >>$(CONSTRAINTS)

setup: .venv/ready

packages:
	$(call need,$(SLURM_PACKAGES))

.venv/ready: pyproject.toml | packages
	$(call venv,.venv)
	$(BIN)/pip install -q -e '.[plots]'
	touch $@

.venv/dev: .venv/ready $(CONSTRAINTS)
	$(BIN)/pip install -q -c $(CONSTRAINTS) -e '.[dev]'
	touch $@

.venv-frameworks/ready: pyproject.toml $(CONSTRAINTS) | packages
	$(call venv,.venv-frameworks)
	.venv-frameworks/bin/pip install -q -c $(CONSTRAINTS) -e '.[dev,frameworks]'
	touch $@

build/vm/ready: pyproject.toml tests/vm/build.sh | packages
	$(call need,debootstrap libmariadb3 ca-certificates)
	$(SUDO) apt-get update -qq
	$(SUDO) tests/vm/build.sh build/vm/root
	$(SUDO) touch $@

build/trixie/ready: pyproject.toml $(CONSTRAINTS) $(wildcard $(TRIXIE)/*.sh) | packages
	$(call need,debootstrap libmariadb3 ca-certificates)
	$(SUDO) apt-get update -qq
	$(SUDO) $(TRIXIE)/build.sh build/trixie
	$(SUDO) touch $@
