ENV := $(CURDIR)/.conda
BIN := $(ENV)/bin
PIP := "$(BIN)/python" -m pip install --quiet --root-user-action ignore
SOURCES := $(shell find csrc -type f)
OWN_CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
CONDA := "$(or $(OWN_CONDA),$(CURDIR)/.tools/micromamba/bin/micromamba)"

# Packages in ~/.local must not stand in for the environment's.
export PYTHONNOUSERSITE := 1

.PHONY: install light demo test lint

install: .conda/.installed

light: .conda/.created
	$(PIP) --editable .

demo: install
	"$(BIN)/d2agri" demo --out demo

test: lint
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/clang-format" --dry-run --Werror $(filter-out %.txt,$(SOURCES)) tests/ops/emulator/*.cpp tests/ops/emulator/*/*
	npx --yes @biomejs/biome@2.6 ci --error-on-warnings
	"$(BIN)/lint-imports"
	"$(BIN)/mypy"

.conda/.installed: .conda/.detectron2 pyproject.toml setup.py $(SOURCES)
	$(PIP) --editable ".[train,prompts,dev]"
	touch $@

.conda/.detectron2: .conda/.torch scripts/install_detectron2.py
	$(PIP) py-rattler
	"$(BIN)/python" scripts/install_detectron2.py
	touch $@

# Before the kernels, whose build looks for this nvcc. Installed together, it gets the version that torch was built with.
.conda/.torch: .conda/.created
ifeq ($(CUDA),no)
	$(CONDA) install --yes --quiet --prefix "$(ENV)" --override-channels --channel conda-forge pytorch-cpu torchvision
else
	$(PIP) "torch>=2.16" "cuda-toolkit[nvcc,cccl]; sys_platform == 'linux'"
endif
	touch $@

.conda/.created: environment.yml
	rm -rf .conda
ifeq ($(OWN_CONDA),)
# Any Python will do. Inside the checkout, pyenv would insist on the one in .python-version.
	cd / && python3 -m pip install --quiet --upgrade --target "$(CURDIR)/.tools/python" py-rattler
	cd / && PYTHONPATH="$(CURDIR)/.tools/python" python3 "$(CURDIR)/scripts/install_micromamba.py" "$(CURDIR)/.tools/micromamba"
endif
	$(CONDA) env create --yes --quiet --prefix "$(ENV)" --file environment.yml
	touch $@
