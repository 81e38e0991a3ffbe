#!/bin/sh
# Score a CSV file and get CSV back. Usage: examples/curl.sh [FILE] [URL]
curl --silent --show-error --fail-with-body \
    --data-binary "@${1:-$(dirname "$0")/toy-events.csv}" \
    -H 'Content-Type: text/csv' -H 'Accept: text/csv' \
    -H "Authorization: Bearer ${TAUSCORE_API_KEY:-}" \
    "${2:-http://localhost:8000}/score"
