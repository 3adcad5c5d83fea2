name: check training

on:
  pull_request:
  schedule:
    - cron: "0 4 * * 1" # a new release of a library changes no line of yours

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt "${PEAT_LIGHTNING:?set this repository variable}"
        env:
          PEAT_LIGHTNING: ${{ vars.PEAT_LIGHTNING }}
      - run: peat check-training train.py --reference tests/train.peat --report report.html
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report.html
