# Each job is one stage of .ci/run. Once a week, "newest" takes that day's JAX in place of the pins.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    timeout-minutes: 300 # for the weekly `make test-long`
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, test, released, places, colab, newest, gpu, bench]
    env:
      STAGE: ${{ matrix.stage }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the released lessons come from the history
      - uses: actions/setup-python@v6
        with:
          # The last one becomes python3.
          python-version: |
            3.13
            3.11
      - if: matrix.stage == 'lint'
        uses: mamba-org/setup-micromamba@v2
      - name: Install Open MPI
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends openmpi-bin
      - name: Drop the pins of the newest versions
        if: github.event_name == 'schedule'
        run: echo "NEWEST_PINS=" >> "$GITHUB_ENV"
      - run: .ci/run "$STAGE"
      - if: matrix.stage == 'test' && github.event_name == 'schedule'
        run: make -k test-long
      - if: matrix.stage == 'places'
        uses: actions/upload-artifact@v4
        with:
          name: site
          path: site

  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test-quick test-lax
