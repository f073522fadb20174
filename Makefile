# Each target makes the environment that it needs in .venv, on first use.
# To use an environment of your own, give its interpreter: make test PYTHON=python3
VENV ?= .venv
BASE_PYTHON ?= python3
ifdef PYTHON
  OURS :=
else
  PYTHON := python
  OURS := $(VENV)/has
  export PATH := $(abspath $(VENV))/bin:$(PATH)
endif
needs = $(if $(OURS),$(OURS)-$(1))
TORCH_oldest := torch==2.11.0
TORCH_newest := torch>=2.16
CUDA_VENVS := $(VENV)-cuda/oldest/ready $(VENV)-cuda/newest/ready

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p' Makefile | awk -F'|' '{printf "%-23s%s\n", $$1, $$2}'

demo: $(call needs,plot) ## train a small model on two ranks, in about two minutes
	PYTHON=$(PYTHON) bash examples/demo.sh

chat: $(call needs,data) $(call needs,eval) $(call needs,plot) ## from raw text to a scored model to talk to
	PYTHON=$(PYTHON) bash examples/from_text_to_chat.sh

test: $(call needs,dev) lint ## lint, then run the tests
	$(PYTHON) -m compileall -q megatron_lite # once, for the many interpreters that the tests start
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'not slow'

test-slow: $(call needs,dev) ## the tests that make test leaves out
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 -m slow

lint: $(call needs,dev) ## ruff, mypy, and the order of imports
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	lint-imports

bench: $(call needs,bench) ## tokens per second beside transformers; ROWS=small picks rows
	$(PYTHON) -m benchmarks.speed $(ROWS)

bench-all: $(call needs,dev) ## each tool and public call at two sizes, beside its peer; ROWS=plan picks rows
	$(PYTHON) -m benchmarks.commands $(ROWS)

bench-start-up: $(call needs,dev) ## a tiny run's first step, beside importing torch
	$(PYTHON) -m benchmarks.start_up

bench-generation: $(call needs,bench) ## generation beside transformers', at batch 1 and 16
	$(PYTHON) -m benchmarks.generation

bench-distillation: $(call needs,dev) ## a student with and without a teacher, on the tokens in DATA=folder
	$(PYTHON) -m benchmarks.distillation $(DATA)

race: $(call needs,bench) $(call needs,data) ## seconds to a loss beside nanochat's recipe; PARTS=large picks others
	$(PYTHON) -m benchmarks.race $(PARTS)

bench-metrics: $(call needs,dev) ## what the default metrics and --log-layers cost a step
	$(PYTHON) -m benchmarks.metrics_cost tiny --train-iters 120
	$(PYTHON) -m benchmarks.metrics_cost small --global-batch-size 8 --vocab-size 8191 --train-iters 21

bench-store: $(call needs,dev) ## the wait for a slow object store, and how much a start fetches
	$(PYTHON) -m benchmarks.store

parity: $(call needs,dev) ## 1,000 steps in each precision, on four ranks, and in transformers
	$(PYTHON) -m benchmarks.parity

soak: $(call needs,dev) fuzz soak-store ## fuzz, put runs through 1,300 faults, and try 200 draws of features
	$(PYTHON) -m tests.soak
	$(PYTHON) -m tests.together

soak-store: $(call needs,dev) ## the 300 of those faults that are an object store's
	$(PYTHON) -m tests.soak_store

fuzz: $(call needs,fuzz) ## ten minutes of atheris for each reader of files
	$(PYTHON) -m tests.fuzz $(READERS)

test-launchers: $(call needs,dev) ## MPI, Slurm, Ray and DLRover, for real; needs root on Debian
	bash tests/launchers/run.sh

test-install: ## the main job from a wheel and from a git URL, on two versions of torch
	BASE_PYTHON=$(BASE_PYTHON) bash tests/install.sh '$(TORCH_oldest)' '$(TORCH_newest)'

test-cuda: $(CUDA_VENVS) ## the GPU path under a simulated driver, on two versions of torch
	status=0; for venv in $(^D); do \
	    $$venv/bin/python -m tests.cuda.driver python -m pytest -q -n 2 --dist worksteal \
	        tests/cuda $(TESTS) || status=1; \
	done; exit $$status

trial-cuda: $(lastword $(CUDA_VENVS)) ## the 700M recipe's trial with simulated values; needs 20 GB
	$(<D)/bin/python -m tests.cuda.driver --values env PYTHON=python bash examples/pretrain_gpt_700m.sh

bench-cuda-model: $(lastword $(CUDA_VENVS)) ## a model of an H100's step, ours and the peers', from counts
	$(<D)/bin/python -m tests.cuda.driver python -m benchmarks.cuda_model $(ROWS)

gpu-check: ## qualify this node's GPUs, with no network: in .venv if there is one, else with python3
	$(if $(OURS),python3,$(PYTHON)) -m tests.gpu_check

docs: $(call needs,dev) ## write docs/flags.md and docs/tool-flags.md from the flags' declarations
	$(PYTHON) -m megatron_lite.arguments.reference > docs/flags.md
	$(PYTHON) -m megatron_lite.tools.reference > docs/tool-flags.md

$(VENV)/has-%: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(BASE_PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

# CUDA builds, of about 5 GB each. Delete the newest's folder to try a later release.
$(VENV)-cuda/%/ready: pyproject.toml
	test -x $(@D)/bin/python || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile '$(TORCH_$*)' -e '.[bench,test]'
	touch $@

.PHONY: help demo chat test test-slow lint bench bench-all bench-start-up bench-generation bench-distillation race bench-metrics bench-store parity soak soak-store fuzz test-launchers test-install test-cuda trial-cuda bench-cuda-model gpu-check docs
