# Judges each pool of the calling repository. docs/fleet.md shows how to call it.
name: Fleet

on:
  workflow_call:
    inputs:
      repository:
        description: Where greenproof is, as OWNER/NAME. By default, the calling repository.
        type: string
        default: ""
      ref:
        description: Its tag or commit
        type: string
        default: ""
      pools:
        description: The pools file, in the calling repository
        type: string
        default: greenproof-pools.toml
      targets:
        description: Further pools, from greenproof's own matrix, such as "cpu cuda"
        type: string
        default: ""
      timings:
        description: Whether the pools are also timed
        type: boolean
        default: false

permissions:
  contents: read

env:
  POOLS: ${{ inputs.pools }}
  TARGETS: ${{ inputs.targets }}
  TIMINGS: ${{ inputs.timings }}
  TRUSTED: ${{ !github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository }}

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
      skipped: ${{ steps.plan.outputs.skipped }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.repository || github.repository }}
          ref: ${{ inputs.ref }}
          path: .greenproof
          persist-credentials: false
      - id: plan
        run: |
          .greenproof/.github/greenproof fleet plan --pools="$POOLS" --targets="$TARGETS" \
            --trusted="$TRUSTED" >> "$GITHUB_OUTPUT"

  pool:
    name: pool ${{ matrix.artifact }}
    needs: plan
    if: needs.plan.outputs.jobs != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.labels }}
    continue-on-error: ${{ !matrix.required }}
    timeout-minutes: ${{ matrix.minutes }}
    env:
      POOL: ${{ matrix.name }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.repository || github.repository }}
          ref: ${{ inputs.ref }}
          path: .greenproof
          persist-credentials: false
      - name: Judge
        timeout-minutes: ${{ matrix.minutes_to_judge }} # before the job's, so that what it has finished is kept
        run: |
          .greenproof/.github/greenproof fleet run "$POOL" --pools="$POOLS" --targets="$TARGETS" \
            --shard="$SHARD" --timings="$TIMINGS" --run-id="$GITHUB_RUN_ID"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          # The gate gets every pool's folder back under its own name.
          name: greenproof-pool-${{ matrix.artifact }}
          path: greenproof-run/
          overwrite: true

  # The check to require.
  gate:
    needs: [plan, pool]
    # A skipped job would count as a pass, so this one runs whatever became of the others.
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.repository || github.repository }}
          ref: ${{ inputs.ref }}
          path: .greenproof
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: greenproof-pool-*
          merge-multiple: true
          path: greenproof-run
      - name: Say what a fork leaves out
        if: needs.plan.outputs.skipped != ''
        env:
          SKIPPED: ${{ needs.plan.outputs.skipped }}
        run: |
          echo "::warning title=Accelerators skipped::A fork gets no self-hosted runner. Not judged: $SKIPPED"
      - name: Judge the results
        run: |
          set -o pipefail
          .greenproof/.github/greenproof fleet gate --pools="$POOLS" --targets="$TARGETS" \
            --trusted="$TRUSTED" --timings="$TIMINGS" --record=greenproof-points \
            --run-id="$GITHUB_RUN_ID" --commit="$GITHUB_SHA" | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: greenproof-points
          path: greenproof-points/
          overwrite: true
