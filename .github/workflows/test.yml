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
          python-version: "3.11"
          cache: pip
      # PoCL runs the OpenCL example kernel on the CPU, and g++ builds the stand-in device.
      - run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd g++
      # The documented figures were measured with this torch.
      - run: python -m venv .venv && .venv/bin/python -m pip install torch==2.14.1 torchvision==0.29.1
      - run: make test
