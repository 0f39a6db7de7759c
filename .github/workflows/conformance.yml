name: Conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      targets:
        description: Targets or images to add, such as "cuda rocm". Replaces GREENPROOF_TARGETS.
        type: string

permissions:
  contents: read

concurrency:
  group: conformance-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - run: .ci/run
      - run: .venv/bin/nox -s lint-containers
      - name: Compare the timings with the base branch's
        if: github.event_name == 'pull_request'
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: .venv/bin/nox -s regression -- --device cpu --against "$BASE"

  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      hosted: ${{ steps.plan.outputs.hosted }}
      accelerators: ${{ steps.plan.outputs.accelerators }}
      required: ${{ steps.plan.outputs.required }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: plan
        env:
          PYTHONPATH: suite
          TARGETS: ${{ inputs.targets || vars.GREENPROOF_TARGETS }}
          TRUSTED: ${{ github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository }}
        run: python3 -m greenproof.containers plan --targets="$TARGETS" --trusted="$TRUSTED" >> "$GITHUB_OUTPUT"

  hosted:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.hosted) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/judge
        with:
          job: ${{ toJSON(matrix) }}

  accelerators:
    name: ${{ matrix.name }}
    needs: plan
    # The plan is a fork's own code, so the fork is refused here as well.
    if: >-
      needs.plan.outputs.accelerators != '[]' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.accelerators) }}
    runs-on: [self-hosted, "greenproof-${{ matrix.name }}"]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/judge
        with:
          job: ${{ toJSON(matrix) }}

  report:
    needs: [plan, hosted, accelerators]
    # A skipped job would count as a pass, so this one runs whatever became of the others.
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: results-*
          path: greenproof-run
      - name: Merge the results, and require every requested target
        env:
          REQUIRED: ${{ needs.plan.outputs.required }}
        run: |
          mapfile -d '' runs < <(find greenproof-run -name run.json -printf '%h\0')
          read -ra required <<< "$REQUIRED"
          if [[ ${#runs[@]} == 0 ]]; then
            echo "No job left a result. Their logs say why."
            exit 1
          fi
          python3 -m venv .venv && .venv/bin/pip install --quiet nox
          rm REPORT.md
          .venv/bin/nox -s report -- --add "${runs[@]}" --require "${required[@]}"
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('REPORT.md') != '' && hashFiles('greenproof-run/**/run.json') != '' }}
        run: cat REPORT.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && hashFiles('REPORT.md') != '' && hashFiles('greenproof-run/**/run.json') != '' }}
        with:
          name: report
          overwrite: true
          path: |
            REPORT.md
            report-details/
            report-plots/
            results/
      # Two images of one target answer to one name in --require.
      - name: Fail if any job did
        if: contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled')
        run: exit 1
