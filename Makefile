# Each target sets up its own virtual environment. TORCH=2.11 picks a release of torch,
# and JOBS=0 runs the tests in one process.
PYTHON ?= python3
TORCH ?=
GPU :=
JOBS ?= logical
# The supported releases that CI leaves out.
BETWEEN ?= 2.12 2.13 2.14 2.15
# What runs on those: the self-check, the offline builds, the dry run, and the tests that lean most on torch's internals.
NEAR_TORCH := tests/test_main.py tests/templates/test_builds.py tests/test_dry_run.py tests/test_patches.py \
	tests/test_private_names.py tests/autotune/test_selector.py tests/autotune/test_regions.py \
	tests/templates/test_attention_builds.py
VENV := .venv$(if $(TORCH),-$(TORCH))
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-build-isolation

.PHONY: demo test lint sanitize versions binaries

demo: $(VENV)/demo.done
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/test.done
	$(VENV)/bin/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

# Needs a GPU.
sanitize: $(VENV)/test.done
	$(VENV)/bin/python -m pytest --sanitize tests/test_sanitizer.py $(PYTEST_ARGS)

# An environment takes several GB, so each goes before the next.
versions:
	set -e; for release in $(BETWEEN); do \
		$(MAKE) test TORCH=$$release PYTEST_ARGS="-q --slow $(NEAR_TORCH)"; \
		rm -rf .venv-$$release; \
	done

# Needs no GPU. GPU=sm_80 builds what that GPU would get. On a machine with one: python tests/binaries.py run binaries*.pt
binaries: $(VENV)/test.done
	$(VENV)/bin/python tests/binaries.py build binaries$(if $(TORCH),-$(TORCH))$(if $(GPU),-$(GPU)).pt $(if $(GPU),--arch $(GPU))

# mypy cannot follow the mapping of templates/ and lowering/ into the package, so it reads an installed copy.
lint: $(VENV)/lint.done
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	rm -rf build $(VENV)/installed
	$(PIP) --no-deps --target $(VENV)/installed .
	cd $(VENV)/installed && ../bin/mypy --config-file ../../pyproject.toml -p inductor_ext
	cd $(VENV)/installed && ../bin/mypy --config-file ../../pyproject.toml ../../examples

# Torch comes first. The extra must then keep that torch, and a torch that came without Triton gets its own.
$(VENV)/%.done: pyproject.toml | $(VENV)/created
	@echo "Installing into $(VENV). If torch is needed, that is several GB."
	$(PIP) --editable . $(if $(TORCH),"torch==$(TORCH).*")
	pins=$$($(VENV)/bin/python -W ignore -c "from inductor_ext import _version; print(*_version.requirements())") \
		&& $(PIP) --editable ".[$*]" $$pins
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
