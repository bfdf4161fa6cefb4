"""`arborl report`: one HTML file that works offline. A run's text travels as JSON, and is only ever shown as text."""

import hashlib
from base64 import b64encode
from pathlib import Path

import orjson

from campaign.ledger import Ledger
from campaign.report.contents import contents

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-%s'">
<title>arborl</title><style>%s</style>
<body><script type="application/json" id="data">%s</script><script>%s</script></body></html>
"""


def report_html(ledger: Ledger) -> str:
    here = Path(__file__).parent
    script = "".join((here / name).read_text("utf-8") for name in ("charts.js", "rollouts.js", "tables.js", "page.js"))
    data = orjson.dumps(contents(ledger)).decode().replace("<", "\\u003c")
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return PAGE % (digest, (here / "page.css").read_text("utf-8"), data, script)
