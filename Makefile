PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find src -type f -not -name '*.pyc' -not -name '*.so')
EVIDENCE := src/tilewright/_evidence
# What `make sanitize` builds. Several take semicolons, as in ISAS="portable;avx512".
ISAS ?= $(if $(filter x86_64,$(shell uname -m)),avx2,neon)
# The demo runs where it is built, so it skips the instruction sets that it would not use, unless one is asked for.
DEMO_ISAS := $(if $(TILEWRIGHT_CPU_ISA),all,native)
OLDEST_TRANSFORMERS := $(shell sed -n 's/.*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
# pip is told not to compile every module that it installs, so Python has to keep the bytecode of those that run.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test large-cases lint wheel ratchet budget tritons models model-structures pairs combinations emulate sanitize sanitize-gpu neon avx512 evidence support figures

demo: .venv-demo/installed-$(DEMO_ISAS)
	.venv-demo/bin/tilewright demo $(ARGS)

# The C++ builds while the dependencies are installed and the linters run, which each keep only one core busy.
test:
	$(MAKE) --no-print-directory --jobs lint .venv/installed
	.venv/bin/tilewright support --evidence $(EVIDENCE) --check docs/support.md
	.venv/bin/pytest -q -n auto --dist worksteal -m "not large" $(ARGS)

large-cases: .venv/installed
	.venv/bin/pytest -q -n auto --dist worksteal -m large tests/test_case_table.py $(ARGS)

lint: .venv/dependencies
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(shell find src gates -name '*.cpp' -o -name '*.h')
	.venv/bin/mypy

# A source archive and, from it, a wheel for $(PYTHON). The kernels run on PyTorch's OpenMP, so it must not bring its own.
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel/tools
	build/wheel/tools/bin/python -m pip install --quiet build auditwheel patchelf
	build/wheel/tools/bin/python -m build --outdir build/wheel
	PATH="$(abspath build/wheel/tools)/bin:$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# The gates, which docs/contributing/gates.md explains.

ratchet: .venv/installed
	.venv/bin/tilewright bench --check $(ARGS)

budget: .venv/installed
	.venv/bin/tilewright budget $(ARGS)

# `budget` under each supported Triton but the one that is installed.
tritons: .venv/installed
	@set -e; for version in $$(.venv/bin/python -c 'from tilewright._runtime.targets import TRITONS; print(*TRITONS)'); do \
		if .venv/bin/python -c "import sys, triton; sys.exit(triton.__version__.startswith('$$version.'))"; then \
			test -d build/triton/$$version || \
				.venv/bin/python -m pip install --quiet --no-compile --no-deps --target build/triton/$$version "triton==$$version.*"; \
			echo "Triton $$version"; \
			PYTHONPATH=build/triton/$$version .venv/bin/tilewright budget $(ARGS); \
		fi; \
	done

# Every model type and the trained models, under the oldest and the newest transformers. A failure stops nothing else.
models: .venv/installed
	rm -rf build/models
	.venv/bin/python -m pip install --quiet --no-compile --target build/models/oldest "transformers==$(OLDEST_TRANSFORMERS)"
	.venv/bin/python -m pip install --quiet --no-compile --target build/models/newest transformers
	@status=0; for age in oldest newest; do \
		export PYTHONPATH=build/models/$$age PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; \
		.venv/bin/pytest -q tests/models/test_real_models.py || status=1; \
		.venv/bin/python gates/sweep.py --record build/models/$$age.json $(ARGS) || status=1; \
	done; \
	.venv/bin/python gates/sweep.py --recorded build/models/oldest.json build/models/newest.json --write docs/models.md && exit $$status

model-structures: .venv/installed
	.venv/bin/python gates/sweep.py --check docs/models.md $(ARGS)

pairs: .venv/installed
	.venv/bin/python gates/pairs.py --check docs/combinations.md $(ARGS)

combinations: .venv/installed
	.venv/bin/python gates/pairs.py --write docs/combinations.md $(ARGS)

emulate: .venv/installed
	.venv/bin/python -m emulator $(ARGS)

sanitize: .venv/installed
	$(call pip_install,.venv,sanitize) --no-deps --upgrade --target build/sanitize/site \
		--config-settings=cmake.define.TILEWRIGHT_SANITIZE=ON --config-settings="cmake.define.TILEWRIGHT_ISAS=$(ISAS)" \
		--config-settings=install.strip=false .
	PYTHONPATH=build/sanitize/site .venv/bin/python gates/sanitize.py asan $(ARGS)

# With the Python that has a GPU build of torch, and Tilewright, installed.
sanitize-gpu:
	$(PYTHON) gates/sanitize.py memcheck $(OPS)
	$(PYTHON) gates/sanitize.py racecheck $(OPS)

neon: .venv/installed
	.venv/bin/cmake -S . -B build/neon --log-level=WARNING -DTILEWRIGHT_KERNEL_SERVER=ON -DTILEWRIGHT_ISAS=neon \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_BUILD_TYPE=Release
	.venv/bin/cmake --build build/neon --parallel $(shell nproc)
	QEMU_LD_PREFIX=/usr/aarch64-linux-gnu .venv/bin/python gates/neon.py build/neon/kernel_server $(ARGS)

# Only compiles, for a CPU on which the tests could not build it.
avx512: .venv/tools
	.venv/bin/cmake -S . -B build/avx512 --log-level=WARNING -DTILEWRIGHT_KERNEL_SERVER=ON -DTILEWRIGHT_ISAS="avx512;avx512bf16"
	.venv/bin/cmake --build build/avx512 --parallel $(shell nproc) --target kernels_avx512 kernels_avx512bf16

# Records all that needs no GPU, for the ops in OPS or for every op.
evidence: .venv/installed
	.venv/bin/tilewright verify $(OPS) --record $(EVIDENCE)
	.venv/bin/tilewright budget $(OPS) --record $(EVIDENCE)
	$(MAKE) emulate ARGS="$(OPS) --record $(EVIDENCE)"
	$(MAKE) neon ARGS="$(OPS) --record $(EVIDENCE)"
	$(MAKE) support

support: .venv/installed
	.venv/bin/tilewright support --evidence $(EVIDENCE) --write docs/support.md

figures: .venv/installed
	.venv/bin/tilewright figures $(ARGS)

# The package is installed, not linked, so the tests see what a user gets. The build folder makes it incremental.
pip_install = PATH="$(abspath $(1))/bin:$$PATH" $(1)/bin/python -m pip install --quiet --no-compile --no-build-isolation \
	--config-settings=build-dir=build/$(2)

.venv/tools .venv-demo/tools:
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=26.3" scikit-build-core nanobind cmake ninja
	touch $@

.venv/dependencies: pyproject.toml .venv/tools
	$(call pip_install,.venv,.venv) --only-deps ".[dev]"
	touch $@

.venv/package: $(SOURCES) .venv/tools
	$(call pip_install,.venv,.venv) --config-settings=cmake.define.TILEWRIGHT_ISAS=usable --no-deps .
	touch $@

.venv/installed: .venv/dependencies .venv/package
	touch $@

.venv-demo/installed-%: $(SOURCES) .venv-demo/tools
	rm -f .venv-demo/installed-*
	$(call pip_install,.venv-demo,.venv-demo) --config-settings=cmake.define.TILEWRIGHT_ISAS=$* ".[hf]" torch==2.13.0
	touch $@
