PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find src -type f -not -name '*.pyc' -not -name '*.so')

.PHONY: demo test

demo: .venv-demo/installed
	.venv-demo/bin/tilewright demo $(ARGS)

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -q -n auto $(ARGS)

# The package is installed, not linked, so the tests see what a user gets. The build folder makes it incremental.
define install
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=24" scikit-build-core nanobind cmake ninja
	PATH="$(abspath $(@D))/bin:$$PATH" $(@D)/bin/python -m pip install --quiet --no-build-isolation \
		--config-settings=build-dir=build/$(@D) $(1)
	touch $@
endef

.venv/installed: $(SOURCES)
	$(call install,".[dev]")

.venv-demo/installed: $(SOURCES)
	$(call install,".[hf]" torch==2.13.0)
