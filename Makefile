# All outputs are inside the checkout: uv in .tools, ROS 2 and the pinned dependencies in .venv, and colcon's in install/.
SHELL := bash
# A version, an interpreter's name or its path. uv downloads a version that is not installed.
PYTHON ?= $(shell cat .python-version)
# `make test-jazzy` sets the suffix, to keep a second environment with its own constraints and build.
SUFFIX :=
VENV := $(CURDIR)/.venv$(SUFFIX)
CONSTRAINTS := requirements/constraints$(SUFFIX).txt
UV := $(CURDIR)/.tools/bin/uv
IN_ROS := source install$(SUFFIX)/setup.bash &&

export PATH := $(VENV)/bin:$(PATH)
export VIRTUAL_ENV := $(VENV)
export AMENT_PREFIX_PATH := $(VENV)
export CMAKE_PREFIX_PATH := $(VENV)
export ROS_AUTOMATIC_DISCOVERY_RANGE := LOCALHOST
unexport PYTHONPATH COLCON_PREFIX_PATH RMW_IMPLEMENTATION ROS_DISCOVERY_SERVER ROS_STATIC_PEERS
# Without cached bytecode, each process that a test starts would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

# Jazzy's Python and libraries. PYENV_VERSION lets pyenv offer another version than that of .python-version.
JAZZY_MAKE := PYENV_VERSION=3.12 $(MAKE) SUFFIX=-jazzy PYTHON=3.12
# The tests that need neither DDS, nor training, nor long simulated runs.
QUICK_TESTS := test/core test/test_site_file.py test/simulation test/commissioning test/recordings test/sources \
  test/estimation/test_*.py test/estimation/integrity/test_state_machine.py test/evaluation/test_metrics.py \
  test/localization/test_{ekf_adapter,jacobians,map_covariance,state_machine,tracker,tracker_coupling,tracker_status}.py
JAZZY_TESTS := $(QUICK_TESTS) test/released test/evaluation/test_report.py test/cli/test_two_gnbs.py \
  test/ros/test_{positioning,tracker}.py
TEST_PACKAGES := $(addprefix $(VENV)/,train.installed test.installed lint.installed)

.SECONDARY:
.PHONY: demo test test-quick test-jazzy model study study-quick lint build test-setup test-jazzy-setup pytest pytest-setup constraints

demo: build $(VENV)/train.installed
	$(IN_ROS) python -m nr_positioning.ros.demo out

# The linters use the second core while the build compiles the kernels.
test: $(TEST_PACKAGES)
	$(MAKE) --jobs 2 lint pytest

test-quick:
	$(MAKE) pytest OPTIONS="$(QUICK_TESTS)"

test-jazzy:
	$(JAZZY_MAKE) pytest OPTIONS="$(JAZZY_TESTS)"

# Two processes with one thread each. test/conftest.py groups and orders the tests.
pytest: pytest-setup
	$(IN_ROS) OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 pytest --numprocesses 2 \
	  --dist loadgroup --no-loadscope-reorder $(OPTIONS)

model: test-setup
	python -m nr_positioning.cli pretrain --out nr_positioning/estimation/model/default.model

study: test-setup
	python -m benchmarks.study out/study

study-quick: test-setup
	python -m benchmarks.study out/study-quick --quick

lint: $(TEST_PACKAGES)
	ruff format --check
	ruff check
	mypy
	lint-imports

benchmark-%: build $(VENV)/benchmark.installed
	$(IN_ROS) PYTHONPATH=test/mocks:$$PYTHONPATH python -m benchmarks.$* $(OPTIONS)

# Pins the latest releases that the requirements allow.
constraints: $(UV)
	$(UV) pip compile --quiet --upgrade --python-version $(shell cat .python-version) --no-annotate \
	  --custom-compile-command 'make constraints' --output-file requirements/constraints.txt \
	  requirements/{demo,train,test,lint,benchmark}.txt
	$(UV) pip compile --quiet --upgrade --python-version 3.12 --no-annotate \
	  --custom-compile-command 'make constraints' --output-file requirements/constraints-jazzy.txt \
	  requirements/{demo,train,test,ubuntu-24.04}.txt

test-setup: build $(TEST_PACKAGES)

test-jazzy-setup:
	$(JAZZY_MAKE) pytest-setup

pytest-setup: build $(VENV)/train.installed $(VENV)/test.installed

# An empty MAKEFLAGS hides the job server of `make test`, which the nested builds cannot reach.
build: $(VENV)/demo.installed $(VENV)/share/tf2_msgs/package.xml
	MAKEFLAGS= colcon --log-level error build --symlink-install --build-base build$(SUFFIX) --install-base install$(SUFFIX) \
	  --event-handlers console_direct- --cmake-args -Wno-dev

$(VENV)/share/tf2_msgs/package.xml: $(VENV)/python.installed | $(VENV)/demo.installed
	cmake -S resource/tf2_msgs -B build$(SUFFIX)/tf2_msgs -Wno-dev -DBUILD_TESTING=OFF -DCMAKE_INSTALL_PREFIX=$(VENV) >/dev/null
	MAKEFLAGS= cmake --build build$(SUFFIX)/tf2_msgs --target install >/dev/null
	@# CMake keeps the source file's modification time, which is older than python.installed.
	touch $@

$(UV):
	python3 -m venv .tools
	.tools/bin/python -m pip install --quiet uv

# Creates the virtual environment or switches it to this Python, and deletes the build outputs of the previous interpreter.
$(VENV)/python.installed: .python-version | $(UV)
	@$(UV) venv --quiet --allow-existing --seed --python '$(PYTHON)' $(VENV) || \
	  { echo 'Python $(PYTHON) was not found or downloaded: install it, or run make PYTHON=/path/to/python'; exit 1; }
	rm -rf build$(SUFFIX) install$(SUFFIX)
	touch $@

$(VENV)/%.installed: requirements/%.txt $(CONSTRAINTS) $(VENV)/python.installed | $(UV)
	$(UV) pip install --quiet --requirements $< --constraints $(CONSTRAINTS)
	@# The ROS wheels' CMake exports name include directories of the machine that built them.
	sed -i 's|"/opt/python/[^"]*"|""|' $(VENV)/share/*/cmake/export_*__rosidl_generator_pyExport.cmake
	touch $@

$(addprefix $(VENV)/,train.installed test.installed lint.installed benchmark.installed): | $(VENV)/demo.installed
