BIN := .venv/bin
# Or every actor would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test first-half second-half lint docs test-install test-chaos test-cluster test-dialogues test-vllm test-vision test-gateway test-gpu setup

demo: setup
	$(BIN)/arborl train $(ARGS)

# In two halves, side by side.
HALF := tests/actors tests/learner
test: .venv/dev
	$(MAKE) -j2 --output-sync=target --no-print-directory first-half lint second-half

first-half:
	$(BIN)/pytest -q $(HALF)

second-half:
	$(BIN)/pytest -q $(HALF:%=--ignore=%)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/base
	$(BIN)/python scripts/settings-page > docs/settings.md

# The demo outside the checkout, installed from a wheel and from a git URL.
test-install: .venv/dev
	$(BIN)/pytest -q --timeout=1800 tests/long/test_install.py

test-chaos: .venv/dev
	$(BIN)/pytest -q -s --timeout=3600 tests/long/test_chaos.py

# As root: its machines are namespaces.
test-cluster: .venv/dev
	scripts/system-packages sshd:openssh-server rsync:rsync
	$(BIN)/pytest -q --timeout=1800 tests/long/test_cluster.py

# On public dialogues, in the files that TAU_BENCH and CM2_SAMPLE name.
test-dialogues: .venv/dev
	$(BIN)/pytest -q -s tests/long/test_dialogues.py

# Against a real vLLM: the installed one, or the program that SERVE_VLLM names.
test-vllm: .venv/dev
	$(BIN)/pytest -q --timeout=1800 tests/long/test_vllm.py

# It downloads SmolVLM-256M.
test-vision: .venv/dev
	$(BIN)/pytest -q -s --timeout=1800 tests/long/test_vision.py

# A real OpenClaw gateway in front of `arborl assistant`.
test-gateway: .venv/dev
	$(BIN)/pytest -q -s --timeout=3600 tests/long/test_gateway.py

test-gpu: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/gpu

setup: .venv/base
	@scripts/system-packages bwrap:bubblewrap /usr/bin/python3:python3

.venv/base: pyproject.toml constraints.txt .python-version
	scripts/install .venv -c constraints.txt -e .
	touch $@

.venv/dev: .venv/base | setup
	scripts/system-packages ip:iproute2 dockerd:docker.io debootstrap:debootstrap chromium:chromium
	scripts/install .venv -c constraints.txt -e '.[dev]'
	touch $@

# The baseline of benchmarks.proxy.
.venv/openenv: .venv/base
	scripts/install .venv --target $@ 'openenv==0.10.*'
