# Every target sets up what it needs. Only Python 3.11+ and make must be there.
PYTHON ?= python3
MODEL ?= local
PORT ?= 8000
UV := .tools/bin/uv
HELPDESK := examples/helpdesk

.PHONY: demo console test docs bench bench-guard clean

demo: .tools/demo/.ready
	@MODEL='$(MODEL)' .tools/demo/bin/python examples/quickstart.py

console: .tools/console/.ready
	@cd $(HELPDESK) && MODEL='$(MODEL)' PORT='$(PORT)' exec ../../.tools/console/bin/python demo.py

# It runs lint, types and the quick tests on $(PYTHON). TOX="-m all" runs what CI runs.
# tox refuses to recreate the folder that it left for a Python that is not installed.
test: .tools/.ready
	rm -rf .tox/py3*
	.tools/bin/tox run $(TOX)

docs: .tools/.ready
	.tools/bin/tox run -e docs
	@echo "To read and search the site: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site"

bench: .tools/bench/.ready
	$(UV) pip install --quiet --compile-bytecode --python .tools/bench --reinstall-package ciel-core ./ciel-core
	.tools/bench/bin/python benchmarks/frameworks.py

bench-guard: .tools/guard/.ready
	.tools/guard/bin/python benchmarks/guard.py

clean:
	rm -rf .tools .tox .cache dist site

.tools/.ready:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet 'uv>=0.13,<1' 'tox>=4.60,<5' 'tox-uv>=1.35,<2'
	@touch $@

.tools/demo/.ready: .tools/.ready $(wildcard ciel-*/pyproject.toml)
	$(UV) venv --quiet --clear --python .tools/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) -e ciel-core -e 'ciel-models[openai,anthropic,gemini,local]'
	@touch $@

.tools/console/.ready: .tools/.ready $(wildcard ciel-*/pyproject.toml) $(HELPDESK)/requirements.txt
	$(UV) venv --quiet --clear --python .tools/bin/python $(@D)
	cd $(HELPDESK) && ../../$(UV) pip install --quiet --compile-bytecode --python ../../$(@D) -r requirements.txt
	@touch $@

# AgentDojo brings its own versions of the vendors' SDKs, so it has an environment of its own.
.tools/guard/.ready: .tools/.ready
	$(UV) venv --quiet --clear --python .tools/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) -e ciel-core agentdojo==0.1.35
	@touch $@

.tools/bench/.ready: .tools/.ready pyproject.toml
	$(UV) venv --quiet --clear --python .tools/bin/python $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --group bench
	@touch $@
