BIN = .venv/bin
# A bpy wheel runs on one Python only, the one that its Blender embeds.
PYTHON_VERSION := $(shell cat .python-version)
MESH ?= out/demo/chair.obj
# The tests of a file share a warm worker, so they run in one process. One thread each avoids oversubscription.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-fast lint lock

setup: .venv/ready
	@$(BIN)/python blender_addon/batch/system_libraries.py --check

.venv/ready: pyproject.toml requirements.lock $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

# uv finds that Python, or else downloads it. Inside this folder, pyenv has no python3 unless it has that very version.
$(BIN)/python$(PYTHON_VERSION):
	cd / && python3 -m venv --clear "$(CURDIR)/build/uv"
	build/uv/bin/python -m pip install --quiet --constraint requirements.lock uv
	build/uv/bin/uv run --quiet --no-project --isolated --python $(PYTHON_VERSION) python -m venv --clear .venv
	rm -r build/uv

demo: setup
ifeq ($(origin MESH),file)
	$(BIN)/python examples/fused_chair.py "$(MESH)"
endif
	$(BIN)/progrip convert "$(MESH)" --out out/demo --preview
	@echo "The .blend, the picture and preview.html are in out/demo"

test: setup
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m "not slow"

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/pyrefly check

# Record the versions in .venv, without the benchmark's peer, or the labels and libraries of one build of torch.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+[a-z0-9]+$$//; /^(nvidia|cuda|triton|blendertk|pythontk)/d' > requirements.lock
