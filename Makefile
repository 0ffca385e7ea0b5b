PYTHON ?= python3
# For check-versions. micromamba makes these two, unless you name others.
OLDEST_PYTHON ?= .venv-python3.10/bin/python
NEWEST_PYTHON ?= .venv-python3.13/bin/python
# What `make wheels` includes.
EXTRAS ?= dicom
# Each gpu- target ends within about this time.
BUDGET_SECONDS ?= 555
# Name another to race with a machine's own torch.
BENCH_PYTHON ?= .venv/bin/python
TIMM_SOURCE = https://raw.githubusercontent.com/huggingface/pytorch-image-models/aa4b5850c1543fa488abf260f18390eda46cf85d
ON_ONE_GPU = CUDA_VISIBLE_DEVICES="$${CUDA_VISIBLE_DEVICES%%,*}"; CUDA_VISIBLE_DEVICES="$${CUDA_VISIBLE_DEVICES:-0}" \
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}:$(CURDIR)/.peers" PYTHONUNBUFFERED=1
CONDA_CREATE = micromamba create -q -y --override-channels -c conda-forge -p
# Tests start Python hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test first-part second-part test-eager test-xla lint docs manual bench peers bench-tpu-memory
.PHONY: gpu-present gpu-check gpu-race gpu-profile
.PHONY: dist wheels docker-pins check-installs check-images check-slurm check-versions

demo: .venv/.installed
	.venv/bin/dualtrain demo

# For each change. A file's tests stay on one worker, since they share their set-up.
check: lint
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n auto --dist loadfile -m 'not slow and not xla and not cuda'

# Three parts run two at a time, and one that fails stops no other. The first starts while torch-xla installs.
SECOND_PART = tests/benchmarks tests/commands tests/memory tests/planning
test: .venv/.installed .venv-s3/bin/minio
	$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync=target first-part test-xla second-part

first-part:
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest $(addprefix --ignore=,$(SECOND_PART))

# A test of `doctor` borrows torch-xla from .venv-xla.
second-part: .venv-xla/.installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -p no:cacheprovider $(SECOND_PART)

test-eager: .venv/.installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest

test-xla: .venv-xla/.installed
	OMP_NUM_THREADS=1 PJRT_DEVICE=CPU .venv-xla/bin/python -m pytest -m xla -p no:cacheprovider $(ARGS)

lint: .venv/.installed .venv-lint/.installed manual
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv-lint/bin/shellcheck .ci/run launch/*.sh launch/*.sbatch release/*.sh tests/support/*.sh
	.venv-lint/bin/actionlint -shellcheck .venv-lint/bin/shellcheck .github/workflows/*.yml
	.venv/bin/hadolint docker/*.Dockerfile

# Into site/. A broken link or a page that mkdocs.yml lacks fails it.
manual: .venv-docs/.installed
	.venv-docs/bin/mkdocs build

docs: .venv/.installed
	.venv/bin/python -m dualtrain.recipe.reference docs/recipe.md
	.venv/bin/python -m dualtrain.recipe.json_schema configs/recipe.schema.json

# The gpu- targets use the machine's own Python and torch. Nothing is installed or downloaded.
gpu-present:
	@$(PYTHON) -c 'import torch' 2>/dev/null || { echo "$(MAKECMDGOALS) needs a GPU and torch, which $(PYTHON) can't import. Set PYTHON." >&2; exit 1; }
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"$(MAKECMDGOALS) needs a GPU, and torch {torch.__version__} finds none.")'

gpu-check: gpu-present
	$(ON_ONE_GPU) timeout --foreground --signal=INT --kill-after=20 $(BUDGET_SECONDS) \
		$(PYTHON) -m pytest -v -m cuda tests/cuda $(ARGS)

gpu-race: WORKLOADS ?= b2-1024
gpu-race: gpu-present
	$(ON_ONE_GPU) $(PYTHON) -m benchmarks.race $(WORKLOADS) --cores 4 --warm-up --budget $(BUDGET_SECONDS)s $(ARGS)

gpu-profile: gpu-present
	$(ON_ONE_GPU) $(PYTHON) -m benchmarks.kernels --budget $(BUDGET_SECONDS)s $(ARGS)

bench: $(filter .venv/.installed,$(BENCH_PYTHON:%/bin/python=%/.installed)) peers
	PYTHONPATH="$(CURDIR):$(CURDIR)/.peers$${PYTHONPATH:+:$$PYTHONPATH}" $(BENCH_PYTHON) -m benchmarks.race $(ARGS)

# Pure Python, so the folder can be copied to a machine without a network.
peers: .peers/pytorch_lightning .peers/train.py

.peers/pytorch_lightning:
	$(PYTHON) -m pip install --disable-pip-version-check --no-deps --target .peers -r requirements/bench.txt

.peers/train.py:
	curl --fail --location --create-dirs --remove-on-error --output $@ $(TIMM_SOURCE)/train.py

bench-tpu-memory: .venv-xla/.installed .venv-tpu-compiler/.installed
	TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python benchmarks/tpu_memory.py .venv-tpu-compiler/bin/python

# The wheel is built from the sdist, so it shows what that lacks.
dist: .venv-build/.installed
	rm -f dist/dualtrain-*
	.venv-build/bin/python -m build

# For a notebook without a network. PYTHON must have that notebook's version.
wheels: dist
	rm -rf dist/wheels
	$(PYTHON) release/wheels.py "$$(echo dist/dualtrain-*.whl)[$(EXTRAS)]" dist/wheels

docker-pins:
	$(PYTHON) release/pins.py

# The three checks below install torch several times over, so CI leaves them out.
check-installs: wheels .venv-build/.installed
	.venv-build/bin/python -m pytest release/test_installs.py $(ARGS)

check-images: .venv-build/.installed
	.venv-build/bin/python -m pytest -s release/test_images.py $(ARGS)

# torch-xla loads libpython, which micromamba's Pythons keep where the linker doesn't look.
QUICK_XLA_TESTS = LD_LIBRARY_PATH="$$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	OMP_NUM_THREADS=1 PJRT_DEVICE=CPU $(1)/bin/python -m pytest -m xla @release/quick-xla-tests.txt
check-versions: .venv-oldest/.installed .venv-newest/.installed .venv-newest-xla/.installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest @release/quick-tests.txt
	$(call QUICK_XLA_TESTS,.venv-oldest)
	OMP_NUM_THREADS=1 .venv-newest/bin/python -m pytest @release/quick-tests.txt
	$(call QUICK_XLA_TESTS,.venv-newest-xla)

# On a real Slurm, which needs root and the packages that the script names.
check-slurm: .venv/.installed
	OMP_NUM_THREADS=1 release/slurm.sh .venv/bin/python -m pytest release/test_slurm.py $(ARGS)

.venv-lint/.installed: requirements/conda-lint.txt
	$(CONDA_CREATE) "$(CURDIR)/$(@D)" --file $<
	touch $@

# A real S3 server. Without it, the tests that need one are skipped.
.venv-s3/bin/minio:
	if command -v micromamba; then $(CONDA_CREATE) "$(CURDIR)/.venv-s3" minio-server=2025.01.20.14.49.07; fi

.venv-build/.installed .venv-docs/.installed .venv-tpu-compiler/.installed: .venv-%/.installed: requirements/%.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check -r $<
	touch $@

.venv-python%/bin/python:
	$(CONDA_CREATE) "$(CURDIR)/.venv-python$*" python=$*

.venv/.installed: requirements/eager.txt requirements/dicom.txt requirements/cloud.txt requirements/neighbours.txt
.venv-xla/.installed: requirements/xla.txt
.venv-oldest/.installed: requirements/oldest.txt requirements/dicom.txt | $(filter .venv-%,$(OLDEST_PYTHON))
.venv-oldest/.installed: override PYTHON = $(OLDEST_PYTHON)
.venv-newest/.installed: requirements/eager.txt requirements/dicom.txt | $(filter .venv-%,$(NEWEST_PYTHON))
.venv-newest-xla/.installed: requirements/xla.txt | $(filter .venv-%,$(NEWEST_PYTHON))
.venv-newest/.installed .venv-newest-xla/.installed: override PYTHON = $(NEWEST_PYTHON)
$(addsuffix /.installed,.venv .venv-xla .venv-oldest .venv-newest .venv-newest-xla): requirements/runtime.txt pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check $(addprefix -r ,$(filter %.txt,$^)) -e .
	touch $@
