"""Where the checkout's folders lie."""

from pathlib import Path

HELPERS = Path(__file__).parent
FIXTURES, ROOT = HELPERS.with_name("fixtures"), HELPERS.parents[1]
