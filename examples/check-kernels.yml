name: check kernels

on: [push, pull_request]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest # it has no GPU, and on Linux torch brings Triton
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install pytest "${PEAT_LIGHTNING:?set this repository variable}" # and your own package
        env:
          PEAT_LIGHTNING: ${{ vars.PEAT_LIGHTNING }}
      - run: python -m pytest tests --peat-seconds 60
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: reproducers
          path: peat-repro/
