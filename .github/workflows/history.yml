# Adds the points of fleet.yml to the branch greenproof-history, and publishes the dashboard.
name: History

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
      record:
        description: Whether fleet.yml has run, and left points
        type: boolean
        default: true
      pages:
        description: Whether to publish on GitHub Pages. The site is an artifact either way.
        type: boolean
        default: true
      results:
        description: A folder of results to show as well
        type: string
        default: ""
      asv:
        description: An asv.conf.json, whose results are in results/asv and on the branch asv-history
        type: string
        default: ""

jobs:
  record:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    outputs:
      site: github-pages-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/checkout@v6
        with:
          repository: ${{ inputs.repository || github.repository }}
          ref: ${{ inputs.ref }}
          path: .greenproof
          persist-credentials: false
      - uses: actions/download-artifact@v7
        if: inputs.record
        with:
          name: greenproof-points
          path: greenproof-points
      # A branch of its own, as the default one may be protected.
      - name: Open the history
        run: |
          git worktree add --detach greenproof-history
          if git show-ref --quiet origin/greenproof-history; then
            git -C greenproof-history switch greenproof-history
          else
            git -C greenproof-history switch --orphan greenproof-history
          fi
      # Each point is a file of its own, so two runs that push at once cannot conflict.
      - name: Extend it
        if: inputs.record
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cp -r greenproof-points/. greenproof-history
          cd greenproof-history
          git() {
            command git -c user.name=greenproof -c user.email=greenproof@invalid \
              -c credential.helper='!gh auth git-credential' "$@"
          }
          git add --all
          git diff --cached --quiet || git commit --quiet --message "Add the results of $GITHUB_SHA"
          for _ in 1 2 3 4 5; do
            git push --quiet origin greenproof-history && exit 0
            git pull --quiet --rebase origin greenproof-history
          done
          exit 1
      - name: Install the dashboard's libraries
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet 'asv>=0.6.6,<0.7' 'jinja2>=3.1' 'plotly>=6'
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Build the dashboard
        env:
          RESULTS: ${{ inputs.results }}
          ASV: ${{ inputs.asv }}
        run: |
          if [[ $ASV ]] && git show-ref --quiet origin/asv-history; then
            git archive origin/asv-history | tar --extract --directory results/asv
          fi
          .greenproof/.github/greenproof dashboard --history=greenproof-history \
            ${RESULTS:+"--results=$RESULTS"} ${ASV:+"--asv=$ASV"}
      - uses: actions/upload-pages-artifact@v4
        with:
          # Pages refuses a run that has two artifacts of one name, as a repeated one would.
          name: github-pages-${{ github.run_attempt }}
          path: greenproof-site
          retention-days: 0 # the repository's own period; this action's default is one day

  publish:
    needs: record
    if: inputs.pages
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    concurrency: greenproof-pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
        with:
          artifact_name: ${{ needs.record.outputs.site }}
