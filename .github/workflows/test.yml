name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # 3.13 runs every test on the newest JAX, and 3.11 a sample on JAX 0.10.
          python-version: |
            3.11
            3.13
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/jaxopt_lite-tests
          key: compilations-${{ github.sha }}
          restore-keys: compilations-
      - run: make test-ci
