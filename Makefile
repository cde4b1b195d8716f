# Each target sets up its own virtual environment. TORCH=2.11 picks a release of torch,
# and JOBS=0 runs the tests in one process.
PYTHON ?= python3
TORCH ?=
JOBS ?= logical
VENV := .venv$(if $(TORCH),-$(TORCH))
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-build-isolation

.PHONY: demo test lint sanitize

demo: $(VENV)/demo.done
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/test.done
	$(VENV)/bin/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

# Needs a GPU.
sanitize: $(VENV)/test.done
	$(VENV)/bin/python -m pytest --sanitize tests/test_sanitizer.py $(PYTEST_ARGS)

# mypy cannot follow the mapping of templates/ and lowering/ into the package, so it reads an installed copy.
lint: $(VENV)/lint.done
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	rm -rf build $(VENV)/installed
	$(PIP) --no-deps --target $(VENV)/installed .
	cd $(VENV)/installed && ../bin/mypy --config-file ../../pyproject.toml -p inductor_ext
	cd $(VENV)/installed && ../bin/mypy --config-file ../../pyproject.toml ../../examples

$(VENV)/%.done: pyproject.toml | $(VENV)/created
	@echo "Installing into $(VENV). If torch is needed, that is several GB."
	$(PIP) --editable ".[$*]" $(if $(TORCH),"torch==$(TORCH).*")
	touch $@

# Unless a release is asked for, the environment sees PYTHON's packages, and so reuses a torch that is there.
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),)
	$(PYTHON) -c "import site; print(*site.getsitepackages(), sep='\n')" \
		> "$$($(VENV)/bin/python -c "import site; print(site.getsitepackages()[0])")/outer.pth"
endif
	$(PIP) "setuptools>=70.1"
	touch $@
