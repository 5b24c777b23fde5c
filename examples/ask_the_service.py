"""Sends images to `d2agri serve`, with only the standard library.

python examples/ask_the_service.py IMAGE... [URL]
"""

import argparse
import json
import os
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("arguments", nargs="+", metavar="IMAGE", help="The last one may be the service's URL.")
arguments = parser.parse_args().arguments
base_url = arguments.pop() if "://" in arguments[-1] else "http://127.0.0.1:8000"

for image_path in map(Path, arguments):
    query = urllib.parse.urlencode({"name": image_path.name})
    request = urllib.request.Request(f"{base_url}/v1/inspect?{query}", image_path.read_bytes())
    if token := os.environ.get("D2AGRI_TOKEN"):
        request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request) as response:
            result = json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["detail"])

    print(f"Frame {result['frame']}: {result['problem'] or 'no problem'}")
    for row in result["objects"]:
        print(row["object"], row["class"], row.get("length_mm"), row.get("decision"), row["flags"])
    # With several views of each nut, the response to the last one has the decisions.
    for decision in result.get("decisions") or ():
        print(f"Nut {decision['nut']}: {decision['decision']} {decision['bin'] or decision['reason']}")
