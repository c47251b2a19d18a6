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
          # The last is the default, and runs the tests on JAX 0.10. The first runs a few on the newest JAX.
          python-version: |
            3.13
            3.11
          cache: pip
      - run: make test
