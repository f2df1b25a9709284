# `make example`, `make test` and `make lint` each set up what they need in $(VENV), and then run.

PYTHON ?= python3
VENV ?= .venv
# For example: make example ARGS=~/Pictures, or make test ARGS="-k report"
ARGS ?=
# For example: make test-installs PYTHONS="python3.11 python3.15"
PYTHONS ?= $(PYTHON)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Most of the installed modules are never imported, so they are compiled on first use.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := "$(BIN)/python" -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt
# The build folder is kept, so only what has changed is compiled again.
KEEP_BUILD := SKBUILD_BUILD_DIR="build/{wheel_tag}"
NATIVE := CMakeLists.txt $(shell find native -type f)

.PHONY: example test lint docs wheel test-wheel test-installs test-native test-ray benchmark-ray format setup clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

example: $(VENV)/example.done
	@cupy=$$($(CUPY_FOR_GPU)) && if [ -n "$$cupy" ]; then $(INSTALL) "$$cupy"; fi
	"$(BIN)/python" examples/photos.py $(ARGS)

# CuPy's hook is tested without a GPU too, for which any build will do. Tests often wait, hence the extra process.
test: $(VENV)/test.done
	cupy=$$($(CUPY_FOR_GPU)) && $(INSTALL) "$${cupy:-cupy-cuda13x}"
	"$(BIN)/python" -m pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 8 $(ARGS)

lint: $(VENV)/lint.done
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	$(C_FILES) | xargs -0 clang-format --dry-run --Werror

# The manual, in build/site. `make test` runs its snippets.
docs: $(VENV)/docs.done
	mkdocs build

format: $(VENV)/lint.done
	ruff check --fix-only .
	ruff format .
	$(C_FILES) | xargs -0 clang-format -i

# An sdist and a manylinux wheel, in dist. pyproject.toml says why two libraries are left alone.
wheel: $(VENV)/wheel.done
	rm -rf dist
	$(KEEP_BUILD) "$(BIN)/python" -m build --quiet --no-isolation --sdist --wheel
	auditwheel repair --exclude liboakum-next.so --exclude libcuda.so.1 --wheel-dir dist dist/*.whl
	rm dist/*-linux_*.whl
	twine check --strict dist/*

test-wheel: wheel
	"$(BIN)/python" -m pytest tests/installs --wheel dist/*.whl --sdist dist/*.tar.gz $(ARGS)

# Each Python gets tools of its own, and compiles Oakum three times.
test-installs:
	for python in $(PYTHONS); do \
		$(MAKE) test-wheel PYTHON="$$python" VENV="build/tools-$$(echo "$$python" | cksum | cut -d' ' -f1)" \
			ARGS='--every-install $(ARGS)' || exit; \
	done

test-native: $(VENV)/tools.done
	$(call sanitize,asan,address$(COMMA)undefined)
	$(call sanitize,tsan,thread)

# Too heavy for `make test`.
test-ray: $(VENV)/ray.done
	$(INSTALL) pytest pytest-timeout
	TEST_RAY=1 $(OFFLINE) "$(BIN)/python" -m pytest tests/ray_cluster tests/docs -k ray $(ARGS)

benchmark-ray: $(VENV)/ray.done
	$(OFFLINE) "$(BIN)/python" -m benchmarks.ray_serve $(ARGS)

# What CI needs, ahead of time.
setup: $(addprefix $(VENV)/,test.done lint.done docs.done wheel.done)

clean:
	rm -rf build dist "$(VENV)"/*.done

$(VENV)/tools.done: constraints.txt
	$(PYTHON) -m venv "$(VENV)"
	$(INSTALL) cmake nanobind ninja scikit-build-core
	@touch $@

$(VENV)/wheel.done: $(VENV)/tools.done
	$(INSTALL) auditwheel build patchelf pytest pytest-timeout twine
	@touch $@

$(VENV)/example.done $(VENV)/test.done $(VENV)/lint.done $(VENV)/docs.done $(VENV)/ray.done: $(VENV)/%.done: \
		$(VENV)/tools.done pyproject.toml $(NATIVE)
	$(KEEP_BUILD) $(INSTALL) --no-build-isolation --editable ".[$*]"
	@touch $@

# Runs a command with no network but loopback, since Ray looks up outside addresses as it starts.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

COMMA := ,
C_FILES := find native benchmarks examples tests -type f \( -name '*.[ch]' -o -name '*.[ch]pp' \) -print0

# Prints the CuPy package that suits the driver, or nothing if there is no GPU.
CUPY_FOR_GPU := "$(BIN)/python" -c 'from oakum.devices.machine import describe; \
	from oakum.frameworks.packages import cupy_for; \
	machine = describe(); print(cupy_for(machine.version) if machine.cards else "")'

define sanitize
cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DOAKUM_PYTHON=OFF -DOAKUM_TESTS=ON -DOAKUM_SANITIZE=$(2)
cmake --build build/$(1)
ctest --test-dir build/$(1) --output-on-failure --no-tests=error --parallel 2
endef
