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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # The script would install these itself, but it needs root for that.
      - run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd g++
      - run: .ci/run
