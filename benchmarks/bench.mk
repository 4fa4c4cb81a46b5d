# The benchmarks. benchmarks/README.md says what each row runs.

BENCH ?=
GPU_CHECK ?=

.PHONY: bench gpu-check

bench: $(VENV)/.peers-installed ## Measure xsp beside its peers: BENCH="long --rounds 5"
	$(BIN)/python -m benchmarks $(BENCH)

# As the hardware targets of ci.mk do, it runs the checkout on the machine's own Python.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/backends:$(CURDIR)/models$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: ## Test and time xsp on this machine's one GPU, offline: GPU_CHECK="--only parity"
	$(DEVICE_PYTHON) -m benchmarks.gpu $(GPU_CHECK)

$(VENV)/.peers-installed: benchmarks/requirements.txt $(INSTALLED)
	DS_BUILD_OPS=0 $(BIN)/pip install --constraint constraints.txt --requirement $<
	touch $@
