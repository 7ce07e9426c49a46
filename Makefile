PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
SIMULATOR ?= ../shared/tools/simulated-cuda
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo docs test lint slow-test slurm-test kill-test real-cases-test simulated-gpu-test gpu gpu-test gpu-bench-train gpu-bench-train-4-cores gpu-bench-predict gpu-bench-models

install: $(INSTALLED)

$(INSTALLED): pyproject.toml nnunet_mmmsca.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/mmsca study --demo --folds 0 1 -o demo

docs: $(INSTALLED)
	rm -rf build/manual && mkdir -p build/manual
	tar -c --exclude __pycache__ *.md CITATION.cff docs results dataset_conversion nnunet_mmmsca/network | tar -x -C build/manual
	$(BIN)/mkdocs build

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

slow-test: $(INSTALLED)
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist loadfile

slurm-test: $(INSTALLED)
	tests/with_slurm.sh $(BIN)/python -m pytest -m slurm

kill-test: $(INSTALLED)
	$(BIN)/python -m pytest -m kill --numprocesses 2

real-cases-test: $(INSTALLED)
	$(BIN)/python -m pytest -m real_cases --numprocesses 2

simulated-gpu-test: $(INSTALLED)
	PYTHONPATH=$(abspath tests/simulated):$(abspath $(SIMULATOR)) $(BIN)/python -m pytest -m gpu -k 'not rivals and not fast_logits and not learns'

gpu-test: gpu
	$(BIN)/python -m pytest -m gpu

gpu-bench-train: gpu
	$(BIN)/mmsca bench train -device cuda

gpu-bench-train-4-cores: gpu
	taskset --cpu-list 0-3 $(BIN)/mmsca bench train -device cuda

gpu-bench-predict: gpu
	$(BIN)/mmsca bench predict -device cuda -f 0 1 2 3 4 --cases 10

gpu-bench-models: gpu
	$(BIN)/mmsca bench models -device cuda

gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA GPU.')"
