name: Conformance

on:
  push:
    branches: [main]
  pull_request:
  merge_group:
  schedule:
    - cron: "43 2 * * *"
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

  fleet:
    uses: ./.github/workflows/fleet.yml
    with:
      targets: always ${{ inputs.targets || vars.GREENPROOF_TARGETS }}
      timings: ${{ github.event_name == 'schedule' }}

  history:
    needs: fleet
    # That of the default branch, with its failures.
    if: ${{ !cancelled() && (github.event_name == 'schedule' || github.event_name == 'push') }}
    permissions:
      contents: write
      pages: write
      id-token: write
    uses: ./.github/workflows/history.yml
    with:
      pages: ${{ vars.GREENPROOF_PAGES != 'false' }}
      results: results
      asv: asv.conf.json

  # The check to require.
  gate:
    needs: [checks, fleet, history]
    # A skipped job would count as a pass, so this one runs whatever became of the others.
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      # A pull request has no history, and a later run's site cancels one that still waits.
      - name: Require every other job
        env:
          CHECKS: ${{ needs.checks.result }}
          FLEET: ${{ needs.fleet.result }}
          HISTORY: ${{ needs.history.result }}
        run: |
          echo "checks: $CHECKS; fleet: $FLEET; history: $HISTORY"
          [[ $CHECKS == success && $FLEET == success && $HISTORY != failure ]]
