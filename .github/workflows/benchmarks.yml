name: Benchmarks

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: benchmarks

jobs:
  plan:
    # The history is that of the default branch.
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      timed: ${{ steps.plan.outputs.timed }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: plan
        env:
          TARGETS: cpu ${{ vars.GREENPROOF_TARGETS }}
        run: .github/greenproof fleet plan --targets="$TARGETS" --trusted=true >> "$GITHUB_OUTPUT"

  time:
    name: pool ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.timed != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.timed) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: ${{ matrix.minutes }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - if: matrix.is_hosted && runner.os == 'Linux'
        run: echo TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - name: Time both solvers
        env:
          OPTIONS: ${{ matrix.options }}
        run: |
          rm -rf results/asv  # so that the artifact holds this measurement alone
          python3 -m venv .venv && .venv/bin/pip install --quiet nox
          printf '%s' "$OPTIONS" | tr '\n' '\0' | xargs -0 .venv/bin/nox -s bench --
      - uses: actions/upload-artifact@v6
        with:
          name: asv-${{ matrix.name }}
          path: results/asv/
          if-no-files-found: error
          overwrite: true

  record:
    needs: [plan, time]
    # One broken runner must not cost the others' timings.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/download-artifact@v7
        with:
          pattern: asv-*
          path: greenproof-run
      # A branch of its own, as the default one may be protected.
      - name: Extend the branch asv-history
        run: |
          git worktree add --detach .asv/history
          if git show-ref --quiet origin/asv-history; then
            git -C .asv/history switch asv-history
          else
            git -C .asv/history switch --orphan asv-history
          fi
          find greenproof-run -name benchmarks.json -execdir cp -r . "$PWD/.asv/history" ';'
          git -C .asv/history add --all
          git -C .asv/history -c user.name=greenproof -c user.email=greenproof@invalid \
            commit --message "Add the timings of $GITHUB_SHA"
      - name: Push it
        env:
          GH_TOKEN: ${{ github.token }}
        run: git -c credential.helper='!gh auth git-credential' push origin asv-history

  dashboard:
    needs: record
    if: ${{ !cancelled() && needs.record.result == 'success' }}
    permissions:
      contents: write
      pages: write
      id-token: write
    uses: ./.github/workflows/history.yml
    with:
      record: false
      pages: ${{ vars.GREENPROOF_PAGES != 'false' }}
      results: results
      asv: asv.conf.json
