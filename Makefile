# Each target sets up what it needs. PYTHON picks the interpreter for a new .venv, and ARGS goes to pytest or the benchmarks.
IN_VENV = PATH="$$PWD/.venv/bin:$$PATH"
# Most tests wait for daemons, so three fit on two cores. Stealing keeps the long ones from queueing at the end.
PARALLEL = -n 3 --dist worksteal

.PHONY: help demo test test-all test-lowest test-slurm chaos lint peers bench setup venv clean

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-11s %s\n", $$1, $$2}' Makefile

demo: setup ## run a small real sweep, and print its table
	$(IN_VENV) python -m producers.grid examples/digits/sweep.yaml
	@echo "The table is in $$(ls runs/*-digits/summary.csv | tail -n 1)"

test: setup ## run the tests, all but the heavy ones
	$(IN_VENV) pytest $(PARALLEL) -m "not heavy and not slurm" $(ARGS)

test-all: setup ## also run the heavy tests, after installing what they need
	@bash scripts/heavy.sh
	$(IN_VENV) pytest $(PARALLEL) -m "not slurm" $(ARGS)

test-lowest: ## run the tests on the oldest Python, Redis and dependencies that labq claims; needs conda or mamba
	@bash scripts/lowest.sh
	@.tools/lowest/bin/python -m compileall -q labq broker workers producers results
	PATH="$$PWD/.tools/lowest/bin:$$PATH" pytest $(PARALLEL) -m "not heavy and not slurm" $(ARGS)

test-slurm: setup ## test against a real single-node Slurm, in a network namespace; needs root
	$(IN_VENV) bash scripts/slurm.sh pytest -m slurm tests/deploy $(ARGS)

chaos: setup ## run jobs under faults, on a shared disk and by SSH, and check the promises; ARGS="--seed 2 --faults 500"
	$(IN_VENV) python -m tests.chaos $(ARGS)

lint: venv ## check style, types and the direction of imports
	$(IN_VENV) ruff check
	$(IN_VENV) ruff format --check
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

peers: venv ## make the clean environment in which `make bench` compares labq with other runners
	@bash scripts/peers.sh

bench: setup ## measure speed and memory
	$(IN_VENV) python -m benchmarks $(ARGS)

setup: venv ## only make .venv, and install a Redis server if there is none
	@bash scripts/redis.sh
	@# As pip does for an install. With PYTHONDONTWRITEBYTECODE set, every command would compile labq anew.
	@.venv/bin/python -m compileall -q labq broker workers producers results

venv:
	@bash scripts/venv.sh

clean: ## remove .venv, .tools and the caches; runs/ stays
	rm -rf .venv .tools build dist *.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name runs -prune -o -name __pycache__ -prune -exec rm -rf {} +
