"""The limits on users' input. Below them a job runs at Spark's default heap. docs/api.md has the table."""

ROW_CHARACTERS = 8_000_000
"""Of all the text in one request."""
IMAGE_BYTES = 20 << 20
ROW_IMAGE_BYTES = 2 * IMAGE_BYTES
LINE_CHARACTERS = 32_000_000
"""Of a line of CSV, a row of JSON, or a request of `batch`."""
TEMPLATE_FIELDS = 500
SAMPLES = 1_024
LABELS = 10_000
CALIBRATION_ROWS = 5_000
NEIGHBOURS = 1_000
"""For one row, in `nearest`, `join` and `deduplicate`."""
SCHEMA_DEPTH = 24
"""Arrow stops at 64 levels. A map takes two of them, and `details` and a UDF add their own."""
SCHEMA_TYPES = 2_000
SCHEMA_CHARACTERS = 1_000_000
FILE_COLUMNS = 2_000
FILE_DEPTH = 50
DOCUMENT_BYTES = 64 << 20
DOCUMENT_UNPACKED_BYTES = 256 << 20
DOCUMENT_PAGES = 10_000
DOCUMENT_SECONDS = 120
PARSER_MEMORY_BYTES = 2 << 30
