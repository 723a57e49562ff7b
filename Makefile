MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# Further arguments for `vllm serve`.
ARGS ?=
# For gsm8k: how many questions, and a folder to take them from. By default, all of the Hub's.
LIMIT ?=
DATA ?=
# For serve-simulated: the card, as 80, 89, 90, 100 or 120.
SM ?= 90
# For test: how many pytest workers run beside each other. Each takes up to 5 GB.
WORKERS ?= 2

export PATH := $(CURDIR)/.venv/bin:$(PATH)
UV := $(or $(shell command -v uv),build/uv/bin/uv)
PIP := $(UV) pip install --python .venv
GPUS := $(shell python3 build_backend/gpu_families.py)
ifneq ($(.SHELLSTATUS),0)
$(error cannot tell which GPUs to build for)
endif
KERNELS := $(if $(GPUS),cuda,install)
# The CUTLASS kernels to build: those for this machine's GPUs, or with none, all.
SMS ?= $(or $(GPUS),90 100 120)
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

SANITIZERS = -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

# Takes a build folder, the folder whose blockfp8/ gets the libraries, and CMake's options.
define build
.venv/bin/cmake -S . -B $(1) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python $(3)
.venv/bin/cmake --build $(1)
.venv/bin/cmake --install $(1) --prefix $(2)
endef

.PHONY: serve serve-simulated install cuda lint format test test-fast test-long sanitize
.PHONY: gsm8k bench-serve load gpu-report llama-cpp

# Else, on Ctrl-C, vLLM kills a GPU's engine the moment that it has asked it to stop.
serve serve-simulated: export VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS ?= 30

serve: $(KERNELS)
	.venv/bin/vllm serve $(MODEL) --quantization blockfp8 --host 127.0.0.1 $(ARGS)

# vLLM's attention kernels in Triton have PTX, and its others do not. A token takes seconds, so
# batches and answers are short.
serve-simulated: MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
serve-simulated: cuda
	tests/gpusim/run $(SM) vllm serve $(MODEL) --quantization blockfp8 --host 127.0.0.1 \
		--attention-backend TRITON_ATTN --enforce-eager --max-model-len 256 --max-num-seqs 2 \
		--max-num-batched-tokens 16 --kv-cache-memory-bytes 32M \
		--override-generation-config '{"temperature": 0, "max_new_tokens": 8}' $(ARGS)

install: .venv/installed
	$(call build,build/native,plugin,$(if $(BLOCKFP8_CUTLASS),-DBLOCKFP8_CUDA=OFF))

cuda: .venv/installed
	$(call build,build/native,plugin,-DBLOCKFP8_CUDA=ON \
		-DBLOCKFP8_ARCHITECTURES="$$(echo $(SMS) | tr ' ' ';')")

gsm8k: $(KERNELS)
	.venv/bin/python -m evals.gsm8k "$(MODEL)" $(if $(LIMIT),--limit $(LIMIT)) \
		$(if $(DATA),--data "$(DATA)") $(ARGS)

bench-serve: $(KERNELS)
	.venv/bin/python -m evals.bench_serve "$(MODEL)" $(ARGS)

load: $(KERNELS)
	.venv/bin/python -m evals.load "$(MODEL)" $(ARGS)

# With whichever Python has torch, and the libraries as `make cuda` left them, here or elsewhere.
gpu-report:
	PYTHONPATH=plugin$${PYTHONPATH:+:$$PYTHONPATH} python3 -m evals.gpu_report $(ARGS)

# An optional peer of bench-serve. From source, since ready-made builds leave instructions unused.
llama-cpp: .venv/installed
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PIP) --no-binary llama-cpp-python --group llama-cpp

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/installed
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(NATIVE_SOURCES)

# A test that hangs fails, with the stack of each thread.
test: PYTEST_OPTIONS = -o faulthandler_timeout=1200 -o faulthandler_exit_on_timeout=true
test-long: PYTEST_OPTIONS = -m long
test test-long: SMS = 90 100 120
test test-long: cuda
	.venv/bin/cmake --build build/native --target test_libraries
	.venv/bin/pytest --numprocesses $(WORKERS) --dist worksteal $(PYTEST_OPTIONS)

test-fast: install
	.venv/bin/pytest -m "not slow"

# Python leaks by design, and ASan needs the C++ library at start-up to follow exceptions.
sanitize: .venv/installed
	$(call build,build/sanitize,build/sanitize/lib,-DCMAKE_CXX_FLAGS_RELEASE="$(SANITIZERS)")
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 .venv/bin/pytest -p tests.sanitized --capture=sys -m "not slow"

# Bytecode is compiled now, since each of vLLM's three processes would otherwise do it at start-up.
.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --allow-existing --python '>=3.11,<3.15' .venv
	$(PIP) --compile-bytecode --requirements pyproject.toml --group dev
	$(PIP) --no-deps --group cutlass
	BLOCKFP8_CUTLASS=0 $(PIP) --no-deps --no-build-isolation --config-setting wheel.cmake=false \
		--editable .
	touch $@

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv
