name: Judge a target
description: Runs one job of the plan, and publishes its summary, JUnit file and results.

inputs:
  job:
    description: An entry of `python -m greenproof.containers plan`, as JSON
    required: true

runs:
  using: composite
  steps:
    - name: Judge
      shell: bash
      env:
        TARGET: ${{ fromJSON(inputs.job).target }}
        OPTIONS: ${{ fromJSON(inputs.job).options }}
      run: |
        rm -rf greenproof-run  # an earlier job's verdict must not stand in for this one's
        python3 -m venv .venv && .venv/bin/pip install --quiet nox
        read -ra options <<< "$OPTIONS"
        .venv/bin/nox -s "conformance-$TARGET" -- "${options[@]}"
    - name: Summarise
      if: ${{ !cancelled() }}
      shell: bash
      env:
        PYTHONPATH: suite
      # Indented, so that nothing a device says is read as Markdown. The step above gave the verdict.
      run: |
        for run in greenproof-run/*/; do
          .venv/bin/python -m greenproof show "$run" 2>&1 || true
        done | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
    - uses: actions/upload-artifact@v6
      if: ${{ !cancelled() }}
      with:
        name: results-${{ fromJSON(inputs.job).name }}
        path: greenproof-run/
        overwrite: true
