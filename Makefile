PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-quick lint gpu-test cluster-test

demo: .venv/runnable
	sh launch/demo.sh demo

test: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

# For use between commits: without the tests that launch ranks, servers or compilers.
test-quick: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The first line fails without a usable GPU, where the tests would all skip. The benchmark runs even if a test fails.
gpu-test: export DS_ACCELERATOR = cuda
gpu-test: export HF_HUB_OFFLINE = 1
gpu-test: .venv/installed
	.venv/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no usable GPU")'
	rm -f build/gpu-tests.xml
	.venv/bin/pytest -m gpu --junitxml build/gpu-tests.xml; status=$$?; \
		.venv/bin/python -m benchmarks.step --sweep 64 512 --test_report build/gpu-tests.xml && exit $$status

# As root, with Debian's iproute2, openssh-server, pdsh, slurm-wlm and munge. It starts its own daemons.
cluster-test: .venv/installed
	.venv/bin/pytest -s tests/cluster/check_nodes.py tests/cluster/check_slurm.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

.venv/runnable: pyproject.toml setup.py
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --editable .
	touch $@

# s3fs pins botocore, and moto needs the boto3 of the same number. pip would search for that pair endlessly.
.venv/installed: .venv/runnable
	.venv/bin/pip install --editable ".[s3]"
	.venv/bin/pip install --editable ".[dev]" \
		"boto3==$$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')"
	touch $@
